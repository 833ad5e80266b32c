"""A sample of questions, their passages in the slow server, and the arms taking turns on them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import chromadb
from chromadb.config import Settings
from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_huggingface import HuggingFaceEmbeddings

from benchmarks.arms import Retriever
from benchmarks.chroma_server import HOST
from benchmarks.data import Question, read_corpus
from benchmarks.prefetching.arms import Arm, Setup
from benchmarks.prefetching.server import Proxy, slow_chroma
from benchmarks.task import Result
from prefetch_rag import Report
from prefetch_rag.corpus.keywords import Keywords
from prefetch_rag.corpus.manifest import EMBEDDER
from prefetch_rag.reporting.scoring import contains_gold
from prefetch_rag.util.progress import progress

# Storing the KV of a whole corpus takes hours, so a sample gets a pool: for each question, its
# gold passages and those that BM25 ranks best.
POOL_GOLD, POOL_RANKED = 4, 8
MAX_QUESTION_CHARACTERS = 1500
Results = dict[Setup, list[Result]]


@dataclass
class Bench:
    model: str
    questions: list[Question]
    pool: list[Document]
    retriever: Retriever
    proxy: Proxy
    max_new_tokens: int
    arms: dict[tuple[str, float], Arm] = field(default_factory=dict)

    def new_arm(self, setup: Setup, **config: Any) -> Arm:
        arm = Arm(self.model, self.retriever, setup, self.max_new_tokens, **config)
        arm.llm.prebuild(self.pool)
        return arm

    def run(self, setups: Sequence[Setup], **config: Any) -> Results:
        for setup in setups:
            if setup[:2] not in self.arms:
                arm = self.arms[setup[:2]] = self.new_arm(setup, **config)
                arm.llm.invoke("Hello", max_new_tokens=2)
        results: Results = {setup: [] for setup in setups}
        with progress("Answering", len(self.questions)) as advance:
            for question in self.questions:
                for setup in random.Random(question.id).sample(setups, len(setups)):
                    self.proxy.delay_s = setup.delay_ms / 1000
                    results[setup].append(self.arms[setup[:2]].answer(question.text))
                advance()
        return results

    def gold(self, results: list[Result]) -> list[float]:
        """For each answer, the share of its question's parts whose gold it holds."""
        return [
            fmean(contains_gold(result.text, part) for part in asked.parts or [asked.answers])
            for result, asked in zip(results, self.questions, strict=True)
        ]


def reports_of(results: list[Result]) -> list[Report]:
    return [result.report for result in results if result.report]


def pool_of(data: Path, questions: list[Question]) -> list[Document]:
    corpus = {str(each.id): each for each in read_corpus(data)}
    keywords = Keywords.build((id, each.page_content) for id, each in corpus.items())
    ids = (
        id
        for each in questions
        for id in (*each.gold_ids[:POOL_GOLD], *keywords.search(each.text, POOL_RANKED))
    )
    return [corpus[id] for id in dict.fromkeys(ids)]


@contextmanager
def open_bench(
    model: str, questions: list[Question], pool: list[Document], top_k: int, max_new_tokens: int
) -> Iterator[Bench]:
    questions = [replace(each, text=each.text[-MAX_QUESTION_CHARACTERS:]) for each in questions]
    with slow_chroma() as proxy:
        settings = Settings(anonymized_telemetry=False)
        client = chromadb.HttpClient(HOST, proxy.server_port, settings=settings)
        embeddings = HuggingFaceEmbeddings(model_name=EMBEDDER)
        chroma = Chroma.from_documents(pool, embeddings, client=client)
        retriever = chroma.as_retriever(search_kwargs={"k": top_k})
        yield Bench(model, questions, pool, retriever, proxy, max_new_tokens)
