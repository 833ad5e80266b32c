"""A fetch writes its queries and retrieves for them, off the model's thread."""

import contextvars
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import describe
from prefetch_rag.reporting.report import Report, RetrievalReport
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.util.threads import in_background

T = TypeVar("T")
Search = Callable[[str], list[Chunk]]
AsyncSearch = Callable[[str], Coroutine[Any, Any, list[Chunk]]]
# A retriever may call the LLM that it is bound to. Such a call must not fetch in its turn.
IS_FETCHING = contextvars.ContextVar("is_fetching", default=False)
# A call sends this many queries at once. On a Mac, embedders choose MPS by default, and PyTorch
# ends a process in which two threads use it.
AT_ONCE = 1 if sys.platform == "darwin" else sys.maxsize


def as_a_fetch(context: contextvars.Context | None = None) -> contextvars.Context:
    """Copy a context, or the current one, so that a fetch sees the variables that its call saw."""
    own = contextvars.copy_context() if context is None else context.copy()
    own.run(IS_FETCHING.set, True)
    return own


class Fetched(NamedTuple):
    chunks: list[Chunk]
    """These chunks are to join the prompt."""
    records: list[RetrievalReport]
    """These fetches brought them, and are given the time that the join takes."""


class Searcher:
    """This retrieves for one answer, in its caller's context, and sends no query twice."""

    def __init__(self, search: Search, caller: contextvars.Context) -> None:
        self._search = search
        self._context = as_a_fetch(caller)
        self._found: dict[str, list[Chunk]] = {}
        self._turns = threading.Semaphore(AT_ONCE)

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        return in_background(work, self._context)

    def search(self, query: str, fired_at: int) -> tuple[RetrievalReport, list[Chunk]]:
        record = RetrievalReport(query=query, fired_at=fired_at, cached=query in self._found)
        try:
            with self._turns:
                chunks = self._found[query] if record.cached else self._search(query)
        except Exception as error:
            record.error = describe(error)
            return record, []
        self._found[query], record.chunk_ids = chunks, [chunk.id for chunk in chunks]
        return record, chunks


class Fetch:
    def __init__(
        self, searcher: Searcher, write: Callable[[], list[str]], record: RetrievalReport
    ) -> None:
        self.record = record
        self.variants: list[RetrievalReport] = []
        self.chunks: list[Chunk] = []
        self._began, self._duration_s = time.perf_counter(), 0.0
        self.result = searcher.in_background(partial(self._run, searcher, write))

    def _run(
        self, searcher: Searcher, write: Callable[[], list[str]]
    ) -> list[tuple[RetrievalReport, list[Chunk]]]:
        first, *others = (partial(searcher.search, each, self.record.fired_at) for each in write())
        pending = list(map(searcher.in_background, others))
        found = [first(), *(each.result() for each in pending)]
        self._duration_s = time.perf_counter() - self._began
        return found

    def need(self, index: int) -> None:
        self.record.needed_at, self.record.lead_s = index, time.perf_counter() - self._began

    def collect(self) -> None:
        """Take in what has arrived by now. Only the model's thread writes to the report."""
        if not self.result.done():
            return
        self.record.finished = True
        if error := self.result.exception():
            self.record.error = describe(error)
            return
        (first, *self.variants), rankings = zip(*self.result.result(), strict=True)
        for field in ("query", "cached", "chunk_ids", "error"):
            setattr(self.record, field, getattr(first, field))
        for each in (self.record, *self.variants):
            each.needed_at, each.finished = self.record.needed_at, True
            each.duration_s, each.lead_s = self._duration_s, self.record.lead_s
        self.chunks = interleave(list(rankings))


def wait_for(
    result: Future[Any], record: RetrievalReport, report: Report, deadline: float
) -> Steps[None]:
    if not result.done():
        start = time.monotonic()
        yield Wait(result, deadline)
        record.wait_s = time.monotonic() - start
        report.retrieval_wait_s += record.wait_s


def interleave(rankings: list[list[T]]) -> list[T]:
    """Merge several rankings into one that is no longer than the longest of them."""
    merged = dict.fromkeys(each for rank in zip_longest(*rankings) for each in rank)
    return [each for each in merged if each is not None][: max(map(len, rankings))]
