"""The workloads. Each is a list of dialogues: a pipeline, and the questions that it is asked."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any

import llama_index.core as llama
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core.chat_engine import CondensePlusContextChatEngine
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.embeddings.huggingface import HuggingFaceEmbedding
from pydantic import Field

import langchain_prefetch_rag
import llama_index_prefetch_rag
from benchmarks.cases import TEMPLATES
from benchmarks.data import Question, Split, read_corpus, read_questions, read_rows
from benchmarks.pipeline import TOP_K, WORK
from benchmarks.vectors import chroma_of, open_chroma
from benchmarks.workloads.records import make_records
from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.manifest import EMBEDDER

TURNS = 4
CHAT_TOP_K = 3
TUTORIAL_SYSTEM = "You are a helpful assistant. Use the following context in your response:\n\n"
CHAT_SYSTEM = "Answer the user's questions from the context that comes with them."

Search = Callable[[str], list[Document]]
Ask = Callable[[str], str]


@dataclass(frozen=True)
class Llms:
    """One arm's settings, in both frameworks."""

    langchain: Any
    llama_index: Any

    @classmethod
    def of(cls, **settings: Any) -> "Llms":
        packages = (langchain_prefetch_rag, llama_index_prefetch_rag)
        return cls(*(package.PredictivePrefetchLLM(**settings) for package in packages))

    def searching(self, search: Search) -> tuple[Any, Any]:
        retriever = langchain_prefetch_rag.AsyncPrefetchRetriever(retriever=RunnableLambda(search))
        return retriever, self.langchain.with_retriever(retriever)


@dataclass(frozen=True)
class Dialogue:
    start: Callable[[Llms], Ask]
    questions: list[Question]
    has_short_answers: bool = True


def _in_template(search: Search, number: int, llms: Llms) -> Ask:
    """The four templates take turns, and half of each one's prompts have shuffled chunks."""
    (retriever, llm), (turn, template) = llms.searching(search), divmod(number, len(TEMPLATES))

    def ask(question: str) -> str:
        texts = [each.page_content for each in retriever.invoke(question)]
        if turn % 2:
            random.Random(question).shuffle(texts)
        messages = list(TEMPLATES.values())[template](question, texts)
        return str(llm.invoke([each.as_dict() for each in messages]).text)

    return ask


def _passages(name: str, data: Path, split: Split) -> Iterator[Dialogue]:
    search = partial(open_chroma(data / name).similarity_search, k=TOP_K)
    for number, question in enumerate(read_questions(data / name, split)):
        yield Dialogue(partial(_in_template, search, number), [question])


def _records(_: Path, split: Split) -> Iterator[Dialogue]:
    for number, (question, found) in enumerate(make_records(150, seed=int(split == "test"))):
        yield Dialogue(
            partial(_in_template, {question.text: found}.__getitem__, number), [question]
        )


def _with_sources(found: list[Document]) -> str:
    return "\n\n".join(f"Source: {it.metadata}\nContent: {it.page_content}" for it in found)


def _tutorial_chain(search: Search, llms: Llms) -> Ask:
    retriever, llm = llms.searching(search)

    def ask(question: str) -> str:
        system = TUTORIAL_SYSTEM + _with_sources(retriever.invoke(question))
        return str(llm.invoke([("system", system), ("user", question)]).text)

    return ask


def _split_and_indexed(texts: dict[str, str]) -> Search:
    splitter = RecursiveCharacterTextSplitter(
        chunk_size=1000, chunk_overlap=200, add_start_index=True
    )
    chunks = splitter.create_documents(list(texts.values()), [{"source": it} for it in texts])
    for number, chunk in enumerate(chunks):
        chunk.id = str(number)
    found = chroma_of(chunks).similarity_search
    # Chroma returns the metadata in any order.
    return lambda question: [
        Document(it.page_content, id=it.id, metadata=dict(sorted(it.metadata.items())))
        for it in found(question)
    ]


def _manual() -> dict[str, str]:
    """Python's language reference, without the two pages that repeat others."""
    repeating = ("compound", "specialnames")
    return {f"docs/{name}.txt": text for name, text in topics.items() if name not in repeating}


def _manual_questions(split: Split) -> list[Question]:
    """A language model wrote them."""
    rows = read_rows(Path(__file__).with_name("manual_questions.jsonl"))
    random.Random(0).shuffle(rows)
    chosen = (it for at, it in enumerate(rows) if (at % 4 == 0) == (split == "tune"))
    return [Question(it["question"], it["question"], it["answers"]) for it in chosen]


def _tutorial_on_a_manual(_: Path, split: Split) -> Iterator[Dialogue]:
    start = partial(_tutorial_chain, _split_and_indexed(_manual()))
    return (Dialogue(start, [question]) for question in _manual_questions(split))


def _tutorial_on_meetings(data: Path, split: Split) -> Iterator[Dialogue]:
    passages = read_rows(data / "qmsum" / "corpus.jsonl")
    meetings = {it["id"]: it["doc_id"] for it in read_rows(data / "qmsum" / "questions.jsonl")}
    for question in read_questions(data / "qmsum", split):
        name = meetings[question.id]
        text = " ".join(each["text"] for each in passages if each["doc_id"] == name)
        start = partial(_tutorial_chain, _split_and_indexed({f"{name}.txt": text}))
        yield Dialogue(start, [question], has_short_answers=False)


def _chat(search: Search, keeps_context: bool, llms: Llms) -> Ask:
    (retriever, llm), history = llms.searching(search), [("system", CHAT_SYSTEM)]

    def ask(question: str) -> str:
        context = "\n\n".join(each.page_content for each in retriever.invoke(question))
        turn = ("user", f"Context:\n{context}\n\nQuestion: {question}")
        reply = str(llm.invoke([*history, turn]).text)
        history.extend([turn if keeps_context else ("user", question), ("assistant", reply)])
        return reply

    return ask


def _conversations(data: Path, split: Split) -> Iterator[list[Question]]:
    rows = {each["id"]: each for each in read_rows(data / "mtrag" / "questions.jsonl")}
    for last in read_questions(data / "mtrag", split):
        said = [*(it["content"] for it in rows[last.id]["history"]), last.text, last.answers[0]]
        if len(said) >= 2 * TURNS:
            yield [Question(last.id, said[at], [said[at + 1]]) for at in range(0, 2 * TURNS, 2)]


def _chats(keeps_context: bool, data: Path, split: Split) -> Iterator[Dialogue]:
    search = _split_and_indexed(
        {it.id or "": it.page_content for it in read_corpus(data / "mtrag")}
    )
    start = partial(_chat, lambda question: search(question)[:CHAT_TOP_K], keeps_context)
    return (Dialogue(start, turns, False) for turns in _conversations(data, split))


@wrap_model_call
def _search_once(request: Any, call: Any) -> Any:
    """A small model would not search unless it had to, nor know when to stop."""
    searches = sum(each.type == "tool" for each in request.messages)
    return call(request.override(tool_choice=["required", "auto", "none"][min(searches, 2)]))


def _agent(search: Search, llms: Llms) -> Ask:
    retriever, llm = llms.searching(search)

    @tool
    def search_wikipedia(query: Annotated[str, Field(max_length=120)]) -> str:
        """Find passages that answer a question."""
        passages = [each.page_content for each in retriever.invoke(query)]
        return "\n\n".join([*passages, f"Now answer in plain words: {query}"])

    agent: Any = create_agent(llm, [search_wikipedia], middleware=[_search_once])
    return lambda question: str(
        agent.invoke({"messages": [("user", question)]})["messages"][-1].text
    )


def _agents(data: Path, split: Split) -> Iterator[Dialogue]:
    start = partial(_agent, partial(open_chroma(data / "squad").similarity_search, k=TOP_K))
    return (Dialogue(start, [question]) for question in read_questions(data / "squad", split))


@cache
def _embedder() -> HuggingFaceEmbedding:
    return HuggingFaceEmbedding(EMBEDDER)


def _llama_index(texts: dict[str, str]) -> Any:
    """With LlamaIndex's default splitter and vector store. It is kept between runs."""
    folder = WORK / "llama-index" / content_hash(json.dumps(texts))
    if not folder.exists():
        pages = [llama.Document(text=it, metadata={"file_path": at}) for at, it in texts.items()]
        index = llama.VectorStoreIndex.from_documents(pages, embed_model=_embedder())
        index.storage_context.persist(folder)
    storage = llama.StorageContext.from_defaults(persist_dir=str(folder))
    return llama.load_index_from_storage(storage, embed_model=_embedder())


def _llama_engine(index: Any, is_chat: bool, llms: Llms) -> Ask:
    retriever = llama_index_prefetch_rag.AsyncPrefetchRetriever(retriever=index.as_retriever())
    llm = llms.llama_index.with_retriever(retriever)
    if is_chat:
        chat = CondensePlusContextChatEngine.from_defaults(retriever, llm=llm)
        return lambda question: str(chat.chat(question))
    engine = RetrieverQueryEngine.from_args(retriever, llm=llm)
    return lambda question: str(engine.query(question))


def _llama_queries(_: Path, split: Split) -> Iterator[Dialogue]:
    start = partial(_llama_engine, _llama_index(_manual()), False)
    return (Dialogue(start, [question]) for question in _manual_questions(split))


def _llama_chats(data: Path, split: Split) -> Iterator[Dialogue]:
    texts = {f"docs/{it.id}.txt": it.page_content for it in read_corpus(data / "mtrag")}
    start = partial(_llama_engine, _llama_index(texts), True)
    return (Dialogue(start, turns, False) for turns in _conversations(data, split))


@dataclass(frozen=True)
class Workload:
    dialogues: Callable[[Path, Split], Iterator[Dialogue]]
    in_a_round: int


WORKLOADS = {
    "squad": Workload(partial(_passages, "squad"), 24),
    "nq": Workload(partial(_passages, "nq"), 12),
    "manual": Workload(_tutorial_on_a_manual, 7),
    "meetings": Workload(_tutorial_on_meetings, 3),
    "records": Workload(_records, 15),
    "chat-kept": Workload(partial(_chats, True), 1),
    "chat-dropped": Workload(partial(_chats, False), 1),
    "llama-query": Workload(_llama_queries, 2),
    "llama-chat": Workload(_llama_chats, 1),
    "agent": Workload(_agents, 4),
}
