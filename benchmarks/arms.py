"""The pipelines that are compared. Each answers a question and times the whole chain."""

import os
import time
from dataclasses import dataclass
from typing import Any

import torch
from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import Runnable
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from torch import Tensor
from transformers import pipeline

from benchmarks.pipeline import WORK, make_chain
from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import Report, collect_reports

Retriever = Runnable[str, list[Document]]


@dataclass
class Result:
    text: str
    first_token_s: float
    total_s: float
    tokens: int
    """Every token that was picked, the one that ends the answer included."""
    report: Report | None = None


class Stock:
    """`ChatHuggingFace`, greedy. Its first token is timed at the model's first scores, which
    is sooner than its streamer would show it."""

    def __init__(self, model: str, dtype: str, retriever: Retriever, max_new_tokens: int) -> None:
        self.dtype = dtype
        generator: Any = pipeline(
            "text-generation",
            model,
            dtype=dtype,
            do_sample=False,
            return_full_text=False,
            max_new_tokens=max_new_tokens,
        )
        llm = HuggingFacePipeline(pipeline=generator, model_id=model)
        self._chain = make_chain(retriever, ChatHuggingFace(llm=llm))
        self._steps: list[tuple[float, Tensor]] = []
        generator.model.register_forward_hook(self._note_step)

    def _note_step(self, _module: Any, _inputs: Any, output: Any) -> None:
        logits = output.logits[0, -1].cpu()
        self._steps.append((time.perf_counter(), logits))

    def answer(self, question: str) -> Result:
        self._steps.clear()
        start = time.perf_counter()
        text = self._chain.invoke(question)
        return Result(
            text, self._steps[0][0] - start, time.perf_counter() - start, len(self._steps)
        )

    def last_logits(self) -> Tensor:
        return torch.stack([logits for _, logits in self._steps])


def faster_stock(model: str, retriever: Retriever, max_new_tokens: int, trial: str) -> Stock:
    def seconds(dtype: str) -> float:
        stock = Stock(model, dtype, retriever, min(max_new_tokens, 16))
        stock.answer(trial)
        return stock.answer(trial).total_s

    return Stock(model, min(("bfloat16", "float32"), key=seconds), retriever, max_new_tokens)


class Ours:
    """The same chain with our two classes. Its first token is timed when text leaves the chain."""

    def __init__(self, model: str, retriever: Retriever, **settings: Any) -> None:
        wrapped = AsyncPrefetchRetriever(retriever=retriever)
        self.llm = PredictivePrefetchLLM(
            model=model, retriever=wrapped, store=WORK / "kv", **settings
        )
        self.engine = self.llm._engine
        self._chain = make_chain(wrapped, self.llm)

    def leave_retrieval_to_the_llm(self) -> None:
        self._chain = self.llm | StrOutputParser()

    def answer(self, question: str) -> Result:
        self._make_cold()
        with collect_reports() as reports:
            start = time.perf_counter()
            pieces = [(time.perf_counter(), piece) for piece in self._chain.stream(question)]
            end = time.perf_counter()
        (report,) = reports
        tokens = report.output_tokens + (report.finish_reason == "stop")
        text = "".join(piece for _, piece in pieces)
        return Result(text, pieces[0][0] - start, end - start, tokens, report)

    def _make_cold(self) -> None:
        """Take the chunks' KV out of our memory and, where it allows that, out of the system's."""
        shelf = self.engine.reader.shelf
        shelf.hot.clear()
        if hasattr(os, "posix_fadvise"):
            for path in shelf.path.glob("chunks/*/*"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
