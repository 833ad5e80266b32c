"""The prefetcher carries out a policy: it starts fetches, and waits for one that is needed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.scores import best_token
from prefetch_rag.prefetch.bandit import Episode
from prefetch_rag.prefetch.fetch import Fetch, Fetched, Searcher, wait_for
from prefetch_rag.prefetch.forecast import Forecast
from prefetch_rag.prefetch.gap import Gap
from prefetch_rag.prefetch.opening import Opening
from prefetch_rag.prefetch.policy import Action, Policy, TokenState
from prefetch_rag.prefetch.query import make_query, open_part
from prefetch_rag.prefetch.signs import SignReader, Signs, chunks_for
from prefetch_rag.reporting.report import Report, RetrievalReport
from prefetch_rag.scheduling.events import Notice, Steps

Forecaster = Callable[[Decoder, int, Signs], Forecast | None]
QueryWriter = Callable[[str, str], list[str]]


@dataclass(frozen=True)
class EagerStart:
    join_at: int
    end_tokens: frozenset[int]

    def is_due(self, index: int, decoder: Decoder) -> bool:
        """Say whether the chunks must join now. An answer that is about to end gets them first."""
        return index >= self.join_at or best_token(decoder.logits) in self.end_tokens


@dataclass
class Prefetcher:
    """A prefetcher makes the fetches in the middle of one answer."""

    policy: Policy
    forecaster: Forecaster | None
    write_queries: QueryWriter
    searcher: Searcher
    question: str
    reader: SignReader
    timeout_s: float
    report: Report
    eager: EagerStart | None = None
    episode: Episode | None = None
    gap: Gap | None = None
    """If this is given, only chunks that hold what the question still lacks may join."""
    opening: Opening | None = None
    need: float | None = None
    """This is the chance that the latest forecast gave."""
    _is_starting: bool = True
    _unused: list[tuple[Fetch, str]] = field(default_factory=list)
    """Each fetch comes with the name that it is for, if any."""

    def start(self) -> Steps[bool]:
        """Fire what needs no answer yet, and say whether `before_question` has chunks to give."""
        if self.eager:
            yield self._fire(0, make_query(self.question, ""))
        for query in (queries := self.opening.queries if self.opening else []):
            yield self._fire(0, query)
        return bool(queries)

    def before_question(self) -> Steps[Fetched]:
        """Return the chunks of the opening fetches. This is called once the first ones are read."""
        assert self.opening
        fetches, self._unused = [fetch for fetch, _ in self._unused], []
        yield from self._wait_for(fetches, 0)
        chunks = self.opening.chunks_for([each.chunks for each in fetches])
        self.reader.add(each.text for each in chunks)
        return Fetched(chunks, [it.record for it in fetches if set(it.chunks) & set(chunks)])

    def before_token(self, index: int, decoder: Decoder, answer: str) -> Steps[Fetched | None]:
        """Return the chunks that are to join before this token is picked."""
        signs = self.reader.read(answer) if self.policy.budget or self._unused else Signs()
        action = self._decide(index, decoder, signs)
        if action in (Action.PREFETCH, Action.FETCH_NOW):
            yield self._fire_for(index, answer, signs.name)
        if action in (Action.USE_PREFETCHED, Action.FETCH_NOW):
            fetch, name = self._unused.pop()
            yield from self._wait_for([fetch], index)
            chunks = chunks_for(name, fetch.chunks)
            chunks = [each for each in chunks if not self.gap or self.gap.is_narrowed_by(each.text)]
            self.reader.add((each.text for each in chunks), [fetch.record.query])
            return Fetched(chunks, [fetch.record])
        return None

    def _decide(self, index: int, decoder: Decoder, signs: Signs) -> Action:
        if self.eager and self._is_starting:
            if not self.eager.is_due(index, decoder):
                return Action.GENERATE
            self._is_starting = False
            return Action.USE_PREFETCHED
        forecaster = self.forecaster if self.policy.budget else None
        forecast = forecaster(decoder, index, signs) if forecaster else None
        self.need = forecast.need if forecast else None
        state = TokenState(index, decoder.entropy, forecast, signs.name, signs.is_due)
        action = self.policy.decide(state)
        self.report.needs = self.policy.needs
        if self.episode:
            self.episode.actions[index] = action
        return action

    def _fire_for(self, index: int, answer: str, name: str) -> Notice:
        write = partial(self.write_queries, open_part(self.question, answer), answer)
        return self._fire(index, self.reader.query(name, answer), None if name else write, name)

    def _fire(
        self, index: int, query: str, write: Callable[[], list[str]] | None = None, name: str = ""
    ) -> Notice:
        """Start a fetch. If `write` is given, it replaces the query, off the model's thread."""
        self.report.retrievals.append(record := RetrievalReport(query=query, fired_at=index))
        self._unused.append((Fetch(self.searcher, write or (lambda: [query]), record), name))
        return Notice("prefetch", {"query": record.query, "token": index})

    def _wait_for(self, fetches: list[Fetch], index: int) -> Steps[None]:
        deadline = time.monotonic() + self.timeout_s
        for fetch in fetches:
            fetch.need(index)
        for fetch in fetches:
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
        for fetch, _ in self._unused:
            self._collect(fetch)
        self.report.retrievals.sort(key=lambda record: record.fired_at)
        if self.eager and self.report.first_grounded_s is None:
            self.report.note("the whole answer was written before its eager start brought chunks")
        if self.episode:
            self.episode.finish(self.report)
