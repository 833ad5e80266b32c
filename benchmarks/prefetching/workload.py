"""A workload is a set's questions, with the way to search for them and to score their answers."""

from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from langchain_chroma import Chroma
from langchain_core.documents import Document

from benchmarks.data import Question, Split, read_questions, read_rows, several_subjects
from benchmarks.pipeline import TOP_K
from benchmarks.task import TEMPLATE
from benchmarks.vectors import chroma_of
from prefetch_rag import PrefetchConfig
from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.ahead import LookAhead
from prefetch_rag.reporting.scoring import contains_gold, f1

# A question with more gold passages, such as "Summarise the meeting", does not fit a prompt.
MAX_GOLD = 8
# A longer gold answer is a summary, which no answer holds word for word.
MAX_SHORT_WORDS = 15
ONE_SUBJECT = "Answer in full sentences, and cover every reading of the question."
# Without this, the model spends its tokens on the first subjects, and is cut off before the last.
SEVERAL_SUBJECTS = "Answer each of the questions in one short sentence."


class Workload:
    def __init__(
        self, folder: Path, split: Split, subjects: int, count: int | None = None, k: int = TOP_K
    ) -> None:
        self.folder, self.k = folder, k
        self.name = folder.name + (f", {subjects} subjects" if subjects > 1 else "")
        asked = [it for it in read_questions(folder, split) if len(it.gold_ids) <= MAX_GOLD]
        self.questions = (several_subjects(asked, subjects) if subjects > 1 else asked)[:count]

    @cached_property
    def documents(self) -> dict[str, Document]:
        return {
            (id := str(row["id"])): Document(
                row["text"], id=id, metadata={"document": row["doc_id"]} if "doc_id" in row else {}
            )
            for row in read_rows(self.folder / "corpus.jsonl")
        }

    @cached_property
    def embedded(self) -> Chroma:
        return chroma_of(list(self.documents.values()))

    def top(self, question: Question, k: int, query: str = "") -> list[Document]:
        """Return the results for a question, or for another query that is sent for it."""
        arguments = self.search_arguments(question)
        return self.embedded.similarity_search(query or question.text, k, **arguments)

    def ahead(self, question: Question) -> list[Document]:
        """Return the question's own results, and the chunks that looking ahead adds."""

        def find(query: str) -> list[Chunk]:
            return [Chunk.of(it.page_content, it.id) for it in self.top(question, self.k, query)]

        ahead = LookAhead(PrefetchConfig(timeout_s=600))
        found = ahead.run(question.text, find(question.text), find)
        return [self.documents[each.id] for each in found.chunks]

    def gold(self, question: Question) -> list[Document]:
        return [self.documents[id] for id in question.gold_ids]

    def search_arguments(self, question: Question) -> dict[str, Any]:
        """Keep a question about one document, such as a meeting, to that document."""
        own = self.gold(question)[0].metadata
        return {"filter": own} if own else {}


def template_for(subjects: int) -> str:
    return f"{TEMPLATE}\n\n{SEVERAL_SUBJECTS if subjects > 1 else ONE_SUBJECT}"


def score(question: Question, answer: str) -> float:
    """Return the share of the short answers that it holds, or its word F1 with a summary."""
    if not question.parts and len(question.answers[0].split()) > MAX_SHORT_WORDS:
        return f1(answer, question.answers)
    return fmean(contains_gold(answer, part) for part in question.parts or [question.answers])
