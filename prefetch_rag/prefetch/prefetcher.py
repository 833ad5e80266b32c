"""Carrying out a policy's decisions: background fetches, and the wait when one is needed."""

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from torch import Tensor

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import describe
from prefetch_rag.events import Steps, Wait
from prefetch_rag.prefetch.policy import Action, Policy
from prefetch_rag.prefetch.query import make_query
from prefetch_rag.prefetch.signals import read_signals
from prefetch_rag.report import Report, RetrievalReport

Search = Callable[[str], list[Chunk]]
# A retriever may call the LLM that it is bound to. Such a call must not fetch in its turn.
IS_FETCHING = contextvars.ContextVar("is_fetching", default=False)


class _Fetch:
    def __init__(
        self, search: Search, record: RetrievalReport, caller: contextvars.Context
    ) -> None:
        self.record = record
        self.result: Future[list[Chunk]] = Future()
        # A daemon of its own: a retriever that never returns must not hold up others, or exit.
        threading.Thread(
            target=caller.copy().run,
            args=(self._run, search),
            name="prefetch-rag fetch",
            daemon=True,
        ).start()

    def _run(self, search: Search) -> None:
        IS_FETCHING.set(True)
        try:
            self.result.set_result(search(self.record.query))
        except BaseException as error:
            self.result.set_exception(error)

    def collect(self) -> list[Chunk]:
        """What has arrived by now, noted in the report."""
        if not self.result.done():
            return []
        if error := self.result.exception():
            self.record.error = describe(error)
            return []
        self.record.chunk_ids = [chunk.id for chunk in self.result.result()]
        return self.result.result()


class Prefetcher:
    """The retrievals of one answer. `search` runs in the caller's context, on another thread."""

    def __init__(
        self,
        policy: Policy,
        search: Search,
        caller: contextvars.Context,
        question: str,
        timeout_s: float,
        report: Report,
    ) -> None:
        self._policy = policy
        self._search = search
        self._caller = caller
        self._question = question
        self._timeout_s = timeout_s
        self._report = report
        self._unused: list[_Fetch] = []

    def before_token(self, index: int, logits: Tensor, answer: str) -> Steps[list[Chunk]]:
        """Returns the chunks to join before this token is picked."""
        action = self._policy.decide(read_signals(index, logits))
        if action in (Action.PREFETCH, Action.FETCH_NOW):
            record = RetrievalReport(query=make_query(self._question, answer), fired_at=index)
            self._report.retrievals.append(record)
            self._unused.append(_Fetch(self._search, record, self._caller))
        if action in (Action.USE_PREFETCHED, Action.FETCH_NOW):
            return (yield from self._wait_for(self._unused.pop(), index))
        return []

    def _wait_for(self, fetch: _Fetch, index: int) -> Steps[list[Chunk]]:
        fetch.record.needed_at = index
        if not fetch.result.done():
            start = time.monotonic()
            yield Wait(fetch.result, start + self._timeout_s)
            fetch.record.wait_s = time.monotonic() - start
            self._report.retrieval_wait_s += fetch.record.wait_s
        if not fetch.result.done():
            fetch.record.error = f"timed out after {self._timeout_s:g} s"
            return []
        return fetch.collect()

    def finish(self) -> None:
        """Note what became of the fetches that were never needed. Late ones are dropped."""
        for fetch in self._unused:
            fetch.collect()
