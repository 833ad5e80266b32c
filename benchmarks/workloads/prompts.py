"""A workload is a series of groups. The prompts of a group share their chunks, or form a chat."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_text_splitters import RecursiveCharacterTextSplitter

from benchmarks.cases import TEMPLATES
from benchmarks.data import Question, Split, read_questions, read_rows
from benchmarks.vectors import chroma_of, open_chroma
from benchmarks.workloads.records import make_records
from prefetch_rag.chunk import content_hash

TOP_K = 4
TURNS, CHAT_TOP_K = 3, 2
# So many questions are asked of one retrieval's chunks, so that a run stores few chunks.
QUESTIONS_A_CONTEXT = 6
TUTORIAL_SYSTEM = "You are a helpful assistant. Use the following context in your response:\n\n"
CHAT_SYSTEM = "Answer the user's questions from the context that comes with them."

Messages = list[dict[str, str]]
Search = Callable[[str], list[Document]]


@dataclass(frozen=True)
class Prompt:
    question: Question
    """Its `answers` are empty where the set has no short ones."""
    chunks: list[Document]
    template: str

    def messages(self) -> Messages:
        question, texts = self.question.text, [each.page_content for each in self.chunks]
        if self.template == "tutorial":
            sources = (f"Source: {it.metadata}\nContent: {it.page_content}" for it in self.chunks)
            system = TUTORIAL_SYSTEM + "\n\n".join(sources)
            return [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return [each.as_dict() for each in TEMPLATES[self.template](question, texts)]


class Group(NamedTuple):
    prompts: list[Prompt]
    is_chat: bool = False
    """Each prompt of a chat follows the earlier ones, their chunks and their answers."""


def _template(number: int, of_documents: bool) -> str:
    """Return the template for a prompt's number. Every third one puts the question first."""
    others = ("tutorial",) if of_documents else ("LlamaIndex default", "tagged")
    return ("context first", "question first", others[number // 3 % len(others)])[number % 3]


def _articles(data: Path, split: Split) -> dict[str, tuple[list[dict[str, Any]], list[Question]]]:
    """Return each SQuAD article's passages and questions. A quarter of them are for tuning."""
    passages = read_rows(data / "squad" / "corpus.jsonl")
    rows = read_rows(data / "squad" / "questions.jsonl")
    random.Random(0).shuffle(rows)
    articles = {}
    for number, title in enumerate(sorted({it["title"] for it in passages}, key=content_hash)):
        if (number % 4 == 0) == (split == "tune"):
            own = [it for it in passages if it["title"] == title]
            asked = (it for it in rows if it["gold_ids"][0] in {each["id"] for each in own})
            questions = [Question(it["id"], it["question"], it["answers"]) for it in asked]
            articles[title] = own, questions
    return articles


def _contexts(
    search: Search, questions: list[Question], numbers: Iterator[int], of_documents: bool
) -> Iterator[Group]:
    """Yield groups of one question's chunks, with the later questions that they answer too."""
    while questions:
        found = search(questions[0].text)
        text = " ".join(each.page_content for each in found)
        answered = (it for it in questions[1:] if it.answers[0] in text)
        asked = [questions[0], *islice(answered, QUESTIONS_A_CONTEXT - 1)]
        questions = [it for it in questions if it not in asked]
        template = _template(next(numbers), of_documents)
        yield Group([Prompt(it, found, template) for it in asked])


def _on_articles(is_cut: bool, data: Path, split: Split) -> Iterator[Group]:
    """Yield two groups for each article, or only one for tuning, so that it sees more articles."""
    numbers = count()
    for title, (passages, questions) in _articles(data, split).items():
        if is_cut:
            search = _cut_with_overlap({f"{title}.txt": " ".join(it["text"] for it in passages)})
        else:
            search = partial(open_chroma(data / "squad").similarity_search, k=TOP_K)
        groups = _contexts(search, questions[:: -1 if is_cut else 1], numbers, is_cut)
        yield from islice(groups, 1 if split == "tune" else 2)


def _cut_with_overlap(texts: dict[str, str]) -> Search:
    """Cut and search documents as LangChain's tutorial does."""
    splitter = RecursiveCharacterTextSplitter(
        chunk_size=1000, chunk_overlap=200, add_start_index=True
    )
    chunks = splitter.create_documents(list(texts.values()), [{"source": it} for it in texts])
    for chunk in chunks:
        chunk.id = f"{chunk.metadata['source']}:{chunk.metadata['start_index']}"
    by_id, chroma = {it.id: it for it in chunks}, chroma_of(chunks)
    return lambda question: [by_id[it.id] for it in chroma.similarity_search(question, TOP_K)]


def _manual(_: Path, split: Split) -> Iterator[Group]:
    """Ask Python's language reference the questions that a language model wrote about it."""
    repeating = ("compound", "specialnames")  # these two pages repeat others
    search = _cut_with_overlap(
        {f"docs/{name}.txt": text for name, text in topics.items() if name not in repeating}
    )
    rows = read_rows(Path(__file__).with_name("manual_questions.jsonl"))
    random.Random(0).shuffle(rows)
    chosen = (it for at, it in enumerate(rows) if (at % 4 == 0) == (split == "tune"))
    for number, row in enumerate(chosen):
        question = Question(row["question"], row["question"], row["answers"])
        yield Group([Prompt(question, search(question.text), _template(number, True))])


def _meetings(data: Path, split: Split) -> Iterator[Group]:
    passages = read_rows(data / "qmsum" / "corpus.jsonl")
    meetings = {it["id"]: it["doc_id"] for it in read_rows(data / "qmsum" / "questions.jsonl")}
    for number, asked in enumerate(read_questions(data / "qmsum", split)):
        name = meetings[asked.id]
        text = " ".join(each["text"] for each in passages if each["doc_id"] == name)
        found = _cut_with_overlap({f"{name}.txt": text})(asked.text)
        yield Group([Prompt(Question(asked.id, asked.text, []), found, _template(number, True))])


def _records(_: Path, split: Split) -> Iterator[Group]:
    for number, (question, found) in enumerate(make_records(150, seed=int(split == "test"))):
        yield Group([Prompt(question, found, _template(number, False))])


def _chats(data: Path, split: Split) -> Iterator[Group]:
    """Yield chats whose turns each ask about another article. Earlier turns keep their chunks."""
    search = partial(open_chroma(data / "squad").similarity_search, k=CHAT_TOP_K)
    firsts = [questions[0] for _, questions in _articles(data, split).values()]
    for start in range(0, len(firsts), TURNS):
        turns = firsts[start : start + TURNS]
        yield Group([Prompt(it, search(it.text), "context first") for it in turns], is_chat=True)


class Workload(NamedTuple):
    groups: Callable[[Path, Split], Iterator[Group]]
    in_a_round: int


WORKLOADS = {
    "passages": Workload(partial(_on_articles, False), 3),
    "articles": Workload(partial(_on_articles, True), 3),
    "manual": Workload(_manual, 2),
    "meetings": Workload(_meetings, 1),
    "records": Workload(_records, 2),
    "chats": Workload(_chats, 1),
}
LONG_DOCUMENTS = ("articles", "manual", "meetings")


def in_rounds(
    data: Path, split: Split, names: Sequence[str], rounds: int
) -> Iterator[tuple[str, int, Group]]:
    """Yield numbered groups. The workloads take turns, so a run can be stopped at any time."""
    sources = {it: enumerate(WORKLOADS[it].groups(data, split)) for it in names or WORKLOADS}
    for name, groups in [*sources.items()] * rounds:
        for number, group in islice(groups, WORKLOADS[name].in_a_round):
            yield name, number, group
