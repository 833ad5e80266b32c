"""A retriever looks ahead by fetching what its first results lack, before it returns them.

Nothing here needs a model, so it also serves a pipeline that has another vendor's LLM.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.errors import describe
from prefetch_rag.prefetch.chains.pool import Lead
from prefetch_rag.prefetch.chains.scorers import Scorers
from prefetch_rag.prefetch.chains.search import strategy_for
from prefetch_rag.prefetch.fetch import AT_ONCE, AsyncSearch, Search, as_a_fetch
from prefetch_rag.reporting.report import RetrievalReport
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.threads import HungCalls, in_background, on_this_thread

logger = logging.getLogger(__name__)

# An outcome has the chunks that a query found, and the seconds that this took.
_Outcome = tuple[list[Chunk], float]


class Found(NamedTuple):
    chunks: list[Chunk]
    """These are the first results, with the added chunks behind them."""
    fetches: list[RetrievalReport]


@dataclass
class LookAhead:
    """This looks ahead for one retriever, within the limits of a `PrefetchConfig`."""

    config: PrefetchConfig = field(default_factory=PrefetchConfig)
    _hung_calls: HungCalls = field(default_factory=HungCalls)

    def run(
        self,
        question: str,
        first: list[Chunk],
        search: Search,
        k: int | None = None,
        in_turn: bool = False,
    ) -> Found:
        """Follow each lead on a thread of its own, and return no more than `k` chunks.

        With `in_turn`, the fetches run one after another on this thread, whose state may hold an
        access rule. None is then cut short, but no round begins after the time limit.
        """
        rounds, context = _Rounds(question, first, self.config, k), as_a_fetch()
        start, turns = on_this_thread if in_turn else in_background, threading.Semaphore(AT_ONCE)
        for queries in rounds:
            running = [start(partial(self._timed, search, it, turns), context) for it in queries]
            wait(running, rounds.time_left())
            rounds.take(running)
        return rounds.result()

    async def arun(
        self, question: str, first: list[Chunk], search: AsyncSearch, k: int | None = None
    ) -> Found:
        """Do the same as `run`, with a task for each lead."""
        rounds, turns = _Rounds(question, first, self.config, k), asyncio.Semaphore(AT_ONCE)
        for queries in rounds:
            running = [_start(search, query, turns) for query in queries]
            try:
                await asyncio.wait(running, timeout=rounds.time_left())
                rounds.take(running)
            finally:
                for task in running:
                    task.cancel()
        return rounds.result()

    def _timed(self, search: Search, query: str, turns: threading.Semaphore) -> _Outcome:
        began = time.perf_counter()
        with self._hung_calls.watch(None, self.config.timeout_s), turns:
            return search(query), time.perf_counter() - began


def _start(search: AsyncSearch, query: str, turns: asyncio.Semaphore) -> asyncio.Task[_Outcome]:
    async def timed() -> _Outcome:
        began = time.perf_counter()
        async with turns:
            return await search(query), time.perf_counter() - began

    return asyncio.create_task(timed(), context=as_a_fetch())


class _Rounds:
    """This runs one question's search within its limits, as rounds of parallel queries."""

    def __init__(
        self, question: str, first: list[Chunk], config: PrefetchConfig, k: int | None
    ) -> None:
        self._first, self._k, self._config = first, k, config
        has_room = bool(first) and k != 1
        self._strategy = strategy_for(question, first, Scorers.shipped()) if has_room else None
        self._deadline = time.monotonic() + config.timeout_s
        self._leads: list[Lead] = []
        self._fetches: list[tuple[RetrievalReport, list[Chunk]]] = []

    def __iter__(self) -> Iterator[list[str]]:
        """Yield each round's queries. A retriever that has failed is not asked again."""
        while self._strategy and self.time_left() and not any(it.error for it, _ in self._fetches):
            budget = self._config.max_retrievals - len(self._fetches)
            self._leads = self._strategy.next_leads(budget)
            if not self._leads:
                return
            yield [lead.query for lead in self._leads]

    def time_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def take(self, outcomes: list[Future[_Outcome]] | list[asyncio.Task[_Outcome]]) -> None:
        assert self._strategy
        records = [RetrievalReport(query=lead.query, fired_at=0) for lead in self._leads]
        found = [self._chunks_of(outcomes[at], record) for at, record in enumerate(records)]
        self._fetches += zip(records, found, strict=True)
        self._strategy.take(list(zip(self._leads, found, strict=True)))

    def _chunks_of(
        self, outcome: Future[_Outcome] | asyncio.Task[_Outcome], record: RetrievalReport
    ) -> list[Chunk]:
        record.needed_at, record.finished = 0, outcome.done()
        if not record.finished:
            record.error = f"timed out after {self._config.timeout_s:g} s"
        elif error := outcome.exception():
            record.error = describe(error)
        else:
            chunks, record.duration_s = outcome.result()
            return chunks
        logger.warning("a fetch for looking ahead failed: %s", printable(record.error))
        return []

    def result(self) -> Found:
        """Return the chunks in their order. Past `k`, the least likely go, but never the first."""
        if not (self._strategy and self._fetches):
            return Found(self._first[: self._k], [])
        chunks, chances = self._first + self._strategy.added(), self._strategy.chances()
        others = sorted(range(1, len(chunks)), key=lambda at: -chances.get(chunks[at].text, 0))
        kept = sorted([0, *others][: self._k])
        new = [chunks[at] for at in kept if at >= len(self._first)]
        for record, found in self._fetches:  # each chunk counts for the first fetch that found it
            record.chunk_ids = [each.id for each in new if each in found]
            new = [each for each in new if each not in found]
        return Found([chunks[at] for at in kept], [record for record, _ in self._fetches])
