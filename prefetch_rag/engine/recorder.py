"""The recorder writes what a request does into its `Report`, as it happens."""

import time
from collections.abc import Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reporting.report import ChunkReport, Report
from prefetch_rag.reporting.trace import Join, Origin, Token
from prefetch_rag.reuse.prefill import PrefillResult
from prefetch_rag.scheduling.events import Notice, Steps


class Recorder:
    def __init__(self, report: Report, started: float) -> None:
        self.report = report
        self._started = started
        self._counted = 0
        self._tokens = report._trace.tokens

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def prefilled(self, prompt: Prompt, result: PrefillResult) -> None:
        trace, self._counted = self.report._trace, len(prompt.ids)
        trace.prompt, trace.ends = prompt.text, prompt.ends
        trace.origins = [Origin.COMPUTED] * len(prompt.ids)
        self._mark([*range(result.restored), *result.staleness.stale.tolist()], Origin.REUSED)
        self.repaired(result.repaired)
        self._note(result)

    def replayed(self, result: PrefillResult, unchanged: int) -> None:
        """Record the prefill after a join.

        The counts are of the caller's prompt, so the tokens behind the join, which moved, drop out.
        """
        self._counted = min(self._counted, unchanged)
        self._note(result)

    def repaired(self, positions: Iterable[int]) -> None:
        self._mark([at for at in positions if at < self._counted], Origin.REPAIRED)

    def chunk(self, id: str, why_missed: str | None) -> Steps[None]:
        self.report.chunks.append(ChunkReport(id=id, hit=why_missed is None, reason=why_missed))
        if why_missed:
            yield Notice("miss", {"id": id, "reason": why_missed})

    def picked(self, is_grounded: bool) -> float:
        report, now = self.report, self.elapsed()
        if not report.ttft_s:
            report.ttft_s = now
        if is_grounded and not report.first_grounded_s:
            report.first_grounded_s = now
        return now

    def token(self, token: Token) -> None:
        self._tokens.append(token)

    def joined(self, chunks: list[Chunk], token: int) -> Steps[None]:
        originals = [each.original for each in chunks]
        self.report._trace.joined += originals
        ids = [each.id for each in chunks]
        self.report._trace.joins.append(Join(token, ids, "\n".join(each.text for each in chunks)))
        yield Notice("join", {"token": token, "ids": ids, "documents": originals})

    def _note(self, result: PrefillResult) -> None:
        if not result.staleness.is_exact:
            self.report.exact, self.report.calibration = False, result.calibration
        for note in result.notes:
            self.report.note(note)

    def _mark(self, positions: list[int], origin: Origin) -> None:
        if not positions:
            return
        origins = self.report._trace.origins
        for at in positions:
            origins[at] = origin
        self.report.reused_tokens = origins.count(Origin.REUSED)
        self.report.repaired_tokens = origins.count(Origin.REPAIRED)
