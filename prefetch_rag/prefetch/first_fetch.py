"""The fetches that are fired before the prompt is read, and run beside its prefill."""

import time
from concurrent.futures import Future
from functools import partial

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.fetch import Fetched, Searcher, wait_for
from prefetch_rag.prefetch.gaps import Evidence
from prefetch_rag.prefetch.lookahead import Lookahead, Need
from prefetch_rag.reporting.report import Report, RetrievalReport
from prefetch_rag.scheduling.events import Notice, Steps

Found = Future[tuple[RetrievalReport, list[Chunk]]]


class FirstFetch:
    def __init__(
        self, searcher: Searcher, evidence: Evidence, budget: int, timeout_s: float, report: Report
    ) -> None:
        self.evidence = evidence
        """With the chunks that were chosen so far."""
        self.budget = budget
        self._searcher = searcher
        self._timeout_s = timeout_s
        self._report = report
        self._lookahead = Lookahead.shipped()
        self._asked: set[frozenset[str]] = set()
        self._running: list[tuple[Need, RetrievalReport, Found]] = []

    def fire(self) -> Steps[None]:
        needs = self._lookahead.needs(self.evidence)
        for need in [each for each in needs if each.gap.subject not in self._asked][: self.budget]:
            self._asked.add(need.gap.subject)
            self.budget -= 1
            self._report.retrievals.append(
                record := RetrievalReport(query=need.gap.query, fired_at=0)
            )
            found = self._searcher.in_background(partial(self._search, need.gap.query))
            self._running.append((need, record, found))
            yield Notice("prefetch", {"query": record.query, "token": 0})

    def collect(self) -> Steps[Fetched | None]:
        """The chunks that are to join. One about a missing subject may name a further hop."""
        chosen, deadline = list[Fetched](), time.monotonic() + self._timeout_s
        while running := self._running:
            self._running, has_new_subject = [], False
            for need, record, found in running:
                chunks = yield from self._wait_for(record, found, deadline)
                new = self._lookahead.worthwhile(self.evidence, need, chunks)
                self.evidence = self.evidence.extended([each.text for each in new])
                chosen += [Fetched(new, record)] if new else []
                has_new_subject |= bool(new) and need.gap.kind == "name"
            if has_new_subject and time.monotonic() < deadline:
                yield from self.fire()
        chunks = [chunk for each in chosen for chunk in each.chunks]
        return Fetched(chunks, chosen[0].record) if chosen else None

    def _search(self, query: str) -> tuple[RetrievalReport, list[Chunk]]:
        began = time.perf_counter()
        record, chunks = self._searcher.search(query, 0)
        record.duration_s = time.perf_counter() - began
        return record, chunks

    def _wait_for(
        self, record: RetrievalReport, found: Found, deadline: float
    ) -> Steps[list[Chunk]]:
        record.needed_at = 0
        yield from wait_for(found, record, self._report, deadline)
        if not found.done():
            record.error = f"timed out after {self._timeout_s:g} s"
            return []
        (own, chunks), record.finished = found.result(), True
        record.chunk_ids, record.error, record.duration_s = own.chunk_ids, own.error, own.duration_s
        return chunks
