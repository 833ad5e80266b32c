"""Looking ahead: a retriever fetches what its first results lack, before it returns them.

Nothing here needs a model, so it also serves a pipeline that has another vendor's LLM.
"""

import asyncio
import contextvars
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.errors import describe
from prefetch_rag.prefetch.fetch import AsyncSearch, Search, as_a_fetch
from prefetch_rag.prefetch.gap_model import GapModel, Need
from prefetch_rag.prefetch.gaps import Evidence
from prefetch_rag.reporting.report import RetrievalReport
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.threads import HungCalls, in_background, on_this_thread

logger = logging.getLogger(__name__)

# The chunks that a query found, and the seconds that this took.
_Outcome = tuple[list[Chunk], float]


class Found(NamedTuple):
    chunks: list[Chunk]
    """These are the first results, with the added chunks behind them."""
    fetches: list[RetrievalReport]


@dataclass
class LookAhead:
    """Looks ahead for one retriever, within the limits of a `PrefetchConfig`."""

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
        """Fetch for each gap on a thread of its own, and return no more than `k` chunks.

        With `in_turn`, the fetches run one after another on this thread, whose state may hold an
        access rule. None is then cut short, but no round begins after the time limit.
        """
        rounds, context = _Rounds(question, first, self.config, k), as_a_fetch()
        start = on_this_thread if in_turn else in_background
        for queries in rounds:
            running = [start(partial(self._timed, search, it), context) for it in queries]
            wait(running, rounds.time_left())
            rounds.take(running)
        return rounds.result()

    async def arun(
        self, question: str, first: list[Chunk], search: AsyncSearch, k: int | None = None
    ) -> Found:
        """Do the same as `run`, with a task for each gap."""
        rounds = _Rounds(question, first, self.config, k)
        for queries in rounds:
            running = [_start(search, query, as_a_fetch()) for query in queries]
            try:
                await asyncio.wait(running, timeout=rounds.time_left())
                rounds.take(running)
            finally:
                for task in running:
                    task.cancel()
        return rounds.result()

    def _timed(self, search: Search, query: str) -> _Outcome:
        began = time.perf_counter()
        with self._hung_calls.watch(None, self.config.timeout_s):
            return search(query), time.perf_counter() - began


def _start(search: AsyncSearch, query: str, context: contextvars.Context) -> asyncio.Task[_Outcome]:
    async def timed() -> _Outcome:
        began = time.perf_counter()
        return await search(query), time.perf_counter() - began

    return asyncio.create_task(timed(), context=context)


class _Rounds:
    """Decides what one question fetches and keeps. Each round's queries run in parallel."""

    def __init__(
        self, question: str, first: list[Chunk], config: PrefetchConfig, k: int | None
    ) -> None:
        self._first, self._k, self._config = first, k, config
        self._evidence = Evidence(question, [each.text for each in first])
        self._model = GapModel.shipped()
        self._deadline = time.monotonic() + config.timeout_s
        self._needs: list[Need] = []
        self._added: list[Chunk] = []
        self._fetches: list[RetrievalReport] = []
        self._goes_on = bool(first) and k != 1

    def __iter__(self) -> Iterator[list[str]]:
        asked: set[frozenset[str]] = set()
        while self._goes_on and self.time_left():
            new = [it for it in self._model.needs(self._evidence) if it.gap.subject not in asked]
            self._needs = new[: self._config.max_retrievals - len(asked)]
            if not self._needs:
                return
            asked.update(need.gap.subject for need in self._needs)
            yield [need.gap.query for need in self._needs]

    def time_left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def take(self, outcomes: list[Future[_Outcome]] | list[asyncio.Task[_Outcome]]) -> None:
        """A chunk about a missing subject may name a further hop, so it opens another round."""
        self._goes_on = False
        for at, need in enumerate(self._needs):
            self._fetches.append(record := RetrievalReport(query=need.gap.query, fired_at=0))
            found = self._chunks_of(outcomes[at], record)
            new = self._model.worthwhile(self._evidence, need, found)
            self._evidence = self._evidence.extended([each.text for each in new])
            self._added += new
            record.chunk_ids = [each.id for each in new]
            self._goes_on |= bool(new) and need.gap.kind == "name"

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
        """Past `k`, an added chunk takes the place of the lowest one that can be spared."""
        kept, added = list(self._first), self._added
        if self._k is not None:
            evidence = self._evidence
            for chunk in reversed(self._first[1:]):
                if len(kept) + len(added) > self._k and evidence.can_spare(chunk.text):
                    kept.remove(chunk)
                    evidence = Evidence(evidence.question, [it.text for it in kept + added])
        return Found((kept + added)[: self._k], self._fetches)
