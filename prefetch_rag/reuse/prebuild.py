"""Storing the KV of many chunks, on request."""

import logging
from collections.abc import Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.progress import progress
from prefetch_rag.report import BuildReport
from prefetch_rag.reuse.library import Library

logger = logging.getLogger(__name__)


def prebuild(library: Library, chunks: Iterable[Chunk], total: int | None) -> BuildReport:
    """Each entry is durable before the next begins, so a killed build resumes where it was."""
    report, written, evicted = BuildReport(), 0, library.store.space.evicted
    drift = library.calibrated()
    with progress("Storing KV", total) as advance:
        for done, chunk in enumerate(chunks, start=1):
            if refusal := library.why_unbuildable(chunk):
                report.skipped[chunk.id] = refusal
                logger.warning("chunk %r was not stored: %s", chunk.id, refusal)
            else:
                library.name(chunk)
                size = library.build(chunk, drift)
                report.built += bool(size)
                report.already_stored += not size
                written += size
            needed = (total - done) * written / report.built if total and report.built else 0
            advance(f"{needed / 2**20:,.0f} MB to go" if needed else f"{written / 2**20:,.0f} MB")
    report.evicted = library.store.space.evicted - evicted
    if report.evicted:
        logger.warning("%d entries were evicted to stay under disk_cap_mb", report.evicted)
    return report
