"""This module answers a question through our pipeline, and times the whole chain."""

import os
import time
from typing import Any

from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import Runnable

from benchmarks.pipeline import WORK, make_chain
from benchmarks.task import Result
from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import collect_reports
from prefetch_rag.engine.components import Components
from prefetch_rag.util.threads import wait_for_background

Retriever = Runnable[str, list[Document]]


class Ours:
    """This runs our LangChain pipeline. Its first token is timed when text leaves the chain."""

    def __init__(self, model: str, retriever: Retriever, **settings: Any) -> None:
        wrapped = AsyncPrefetchRetriever(retriever=retriever)
        settings.setdefault("store", WORK / "kv")
        components = self.components()

        class Llm(PredictivePrefetchLLM):
            def _components(self) -> Components:
                return components

        self.llm = Llm(model=model, retriever=wrapped, **settings)
        self.engine = self.llm._engine
        self._chain = make_chain(wrapped, self.llm)

    def components(self) -> Components:
        return Components()

    def leave_retrieval_to_the_llm(self) -> None:
        self._chain = self.llm | StrOutputParser()

    def answer(self, question: str) -> Result:
        self._make_cold()
        with collect_reports() as reports:
            start = time.perf_counter()
            pieces = [(time.perf_counter(), piece) for piece in self._chain.stream(question)]
            end = time.perf_counter()
        wait_for_background(60)  # an unused fetch must not slow the next arm
        (report,) = reports
        tokens = report.output_tokens + (report.finish_reason == "stop")
        text = "".join(piece for _, piece in pieces)
        return Result(text, pieces[0][0] - start, end - start, tokens, report)

    def _make_cold(self) -> None:
        """Take the chunks' KV out of our memory and, where it allows that, out of the system's."""
        self.engine.upkeep.unload_chunks()
        if hasattr(os, "posix_fadvise"):
            for path in self.engine.upkeep.model_folder.glob("chunks/*/*"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
