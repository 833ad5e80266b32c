"""Storing the KV of many chunks, on request."""

import logging
from collections.abc import Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.model.batch import MAX_STEP_ROWS
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.library import Library, Tokenised
from prefetch_rag.util.progress import progress

logger = logging.getLogger(__name__)


def prebuild(library: Library, chunks: Iterable[Chunk], total: int | None) -> BuildReport:
    """Each batch is durable before the next begins, so a killed build resumes where it was."""
    build, evicted = _Build(library), library.store.quota.evicted
    with progress("Storing KV", total) as advance:
        try:
            for done, chunk in enumerate(chunks, start=1):
                build.add(chunk)
                advance(build.disk_remark(total - done if total else 0))
        except Exception:  # a bad document must not cost those before it
            build.flush()
            raise
        build.flush()
    report = build.report
    report.evicted = library.store.quota.evicted - evicted
    if report.evicted:
        logger.warning("%d entries were evicted to stay under disk_cap_mb", report.evicted)
    return report


class _Build:
    """Gathers chunks until they fill a step of the model."""

    def __init__(self, library: Library) -> None:
        self.report = BuildReport()
        self._library = library
        self._drift = library.calibrated()
        self._batch: dict[str, Tokenised] = {}
        self._batch_tokens = 0
        self._written = 0

    def add(self, chunk: Chunk) -> None:
        if isinstance(tokenised := self._library.tokenise(chunk), str):
            self.report.skipped[chunk.id] = tokenised
            logger.warning("chunk %r was not stored: %s", chunk.id, tokenised)
            return
        self._library.name(chunk)
        self._library.share_name(chunk)
        if chunk.text in self._batch or not self._library.is_wanted(chunk):
            self.report.already_stored += 1
            return
        tokens = len(tokenised.ids)
        if self._batch_tokens + tokens > MAX_STEP_ROWS:
            self.flush()
        self._batch[chunk.text] = tokenised
        self._batch_tokens += tokens

    def flush(self) -> None:
        batch, self._batch, self._batch_tokens = list(self._batch.values()), {}, 0
        if batch:
            sizes = self._library.build(batch, self._drift)
            self._written += sum(sizes)
            self.report.built += len(sizes)

    def disk_remark(self, to_come: int) -> str:
        if not (to_come and self.report.built):
            return f"{self._written / 2**20:,.0f} MB"
        needed = (to_come + len(self._batch)) * self._written / self.report.built
        return f"{needed / 2**20:,.0f} MB to go"
