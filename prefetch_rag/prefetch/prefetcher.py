"""Carrying out a policy's decisions: background fetches, and the wait when one is needed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from prefetch_rag.chunk import Chunk
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.scores import best_token
from prefetch_rag.prefetch.bandit import Episode
from prefetch_rag.prefetch.fetch import Fetch, Fetched, Searcher, wait_for
from prefetch_rag.prefetch.forecast import Forecast
from prefetch_rag.prefetch.gaps import Evidence
from prefetch_rag.prefetch.policy import Action, Policy, TokenState
from prefetch_rag.prefetch.query import make_query, open_part, plain_queries
from prefetch_rag.reporting.report import Report, RetrievalReport
from prefetch_rag.scheduling.events import Notice, Steps

Forecaster = Callable[[Decoder, int], Forecast | None]
QueryWriter = Callable[[str, str], list[str]]


@dataclass(frozen=True)
class EagerStart:
    join_at: int
    end_tokens: frozenset[int]

    def is_due(self, index: int, decoder: Decoder) -> bool:
        """An answer that is about to end gets its chunks first."""
        return index >= self.join_at or best_token(decoder.logits) in self.end_tokens


@dataclass
class Prefetcher:
    """Makes the fetches in the middle of one answer."""

    policy: Policy
    forecaster: Forecaster | None
    write_queries: QueryWriter
    searcher: Searcher
    question: str
    timeout_s: float
    report: Report
    eager: EagerStart | None = None
    episode: Episode | None = None
    evidence: Evidence | None = None
    """If this is given, only chunks that hold what the question still lacks may join."""
    need: float | None = None
    """The chance that the latest forecast gave."""
    _is_starting: bool = True
    _unused: list[Fetch] = field(default_factory=list)

    def start(self) -> Steps[None]:
        """Fire an eager start's fetch. This is called before the prompt is read."""
        if self.eager:
            yield self._fire(0, plain_queries, self.question, "")

    def before_token(self, index: int, decoder: Decoder, answer: str) -> Steps[Fetched | None]:
        """Return the chunks that are to join before this token is picked."""
        action = self._decide(index, decoder)
        if action in (Action.PREFETCH, Action.FETCH_NOW):
            yield self._fire(index, self.write_queries, open_part(self.question, answer), answer)
        if action in (Action.USE_PREFETCHED, Action.FETCH_NOW):
            yield from self._wait_for(fetch := self._unused.pop(), index)
            return Fetched(self._of_use(fetch.chunks), fetch.record)
        return None

    def _of_use(self, chunks: list[Chunk]) -> list[Chunk]:
        return [it for it in chunks if not self.evidence or self.evidence.would_gain_by(it.text)]

    def _decide(self, index: int, decoder: Decoder) -> Action:
        if self.eager and self._is_starting:
            if not self.eager.is_due(index, decoder):
                return Action.GENERATE
            self._is_starting = False
            return Action.USE_PREFETCHED
        forecast = (
            self.forecaster(decoder, index) if self.forecaster and self.policy.budget else None
        )
        self.need = forecast.need if forecast else None
        action = self.policy.decide(TokenState(index, decoder.entropy, forecast))
        self.report.needs = self.policy.needs
        if self.episode:
            self.episode.actions[index] = action
        return action

    def _fire(self, index: int, write: QueryWriter, question: str, answer: str) -> Notice:
        record = RetrievalReport(query=make_query(question, answer), fired_at=index)
        self.report.retrievals.append(record)
        self._unused.append(Fetch(self.searcher, partial(write, question, answer), record))
        return Notice("prefetch", {"query": record.query, "token": index})

    def _wait_for(self, fetch: Fetch, index: int) -> Steps[None]:
        fetch.record.needed_at = index
        deadline = time.monotonic() + self.timeout_s
        yield from wait_for(fetch.result, fetch.record, self.report, deadline)
        if fetch.result.done():
            self._collect(fetch)
        else:
            fetch.record.error = f"timed out after {self.timeout_s:g} s"

    def _collect(self, fetch: Fetch) -> None:
        fetch.collect()
        self.report.retrievals += fetch.variants

    def finish(self) -> None:
        """Note what became of the fetches that were never needed. Late ones are dropped."""
        for fetch in self._unused:
            self._collect(fetch)
        self.report.retrievals.sort(key=lambda record: record.fired_at)
        if self.eager and self.report.first_grounded_s is None:
            self.report.note("the whole answer was written before its eager start brought chunks")
        if self.episode:
            self.episode.finish(self.report)
