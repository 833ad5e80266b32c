"""`prebuild` stores the KV of many chunks, when the user asks for it."""

import logging
from collections.abc import Iterable
from functools import partial

from prefetch_rag.chunk import Chunk
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.building.builder import ChunkBuilder, TokenisedChunk
from prefetch_rag.reuse.calibration.fitter import ShouldStop, StoppedError
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.scheduling.scheduler import MAX_STEP_ROWS
from prefetch_rag.util.files import require_free_disk
from prefetch_rag.util.heap import trim_heap
from prefetch_rag.util.progress import progress
from prefetch_rag.util.threads import in_background

logger = logging.getLogger(__name__)

# So many look-ups run at once, because each is a round trip to a remote store.
LOOKUPS_AT_ONCE = 8


def prebuild(
    builder: ChunkBuilder,
    chunks: Iterable[Chunk],
    total: int | None,
    since_ns: int,
    is_cancelled: ShouldStop,
) -> BuildReport:
    """Store chunks in batches. Each is durable before the next, so a killed build can resume."""
    builder.introduce()
    try:
        build = _Build(builder, builder.calibrated(is_cancelled), since_ns)
    except StoppedError:
        return BuildReport()
    evicted = builder.store.quota.evicted
    with progress("Storing KV", total) as advance:
        try:
            for done, chunk in enumerate(chunks, start=1):
                build.add(chunk)
                advance(build.disk_remark(total - done if total else 0))
        except Exception:  # a bad document must not cost those before it
            build.flush()
            raise
        build.flush()
    trim_heap()
    report = build.report
    report.evicted = builder.store.quota.evicted - evicted
    if report.evicted:
        logger.warning("%d entries were evicted to stay under disk_cap_mb", report.evicted)
    return report


def not_stored(builder: ChunkBuilder, chunks: list[Chunk]) -> list[Chunk]:
    if not builder.has_calibration():
        return chunks
    shares = [chunks[start::LOOKUPS_AT_ONCE] for start in range(LOOKUPS_AT_ONCE)]
    asked = [in_background(partial(set[Chunk], filter(builder.holds, share))) for share in shares]
    stored: set[Chunk] = set().union(*(each.result() for each in asked))
    return [chunk for chunk in chunks if chunk not in stored]


class _Build:
    """A build gathers chunks until they fill a step of the model."""

    def __init__(self, builder: ChunkBuilder, quick_fit: QuickFit, since_ns: int) -> None:
        self.report = BuildReport()
        self._builder = builder
        self._since_ns = since_ns
        self._quick_fit = quick_fit
        self._batch: dict[str, TokenisedChunk] = {}
        self._batch_tokens = 0
        self._written = 0

    def add(self, chunk: Chunk) -> None:
        if isinstance(tokenised := self._builder.tokenise(chunk), str):
            self.report.skipped[chunk.id] = tokenised
            logger.warning("chunk %r was not stored: %s", chunk.id, tokenised)
            return
        self._builder.store.follow_deletions()
        if not self._builder.store.add_name(chunk, self._since_ns):
            self.report.skipped[chunk.id] = "it was forgotten after this build began"
            return
        self._builder.store.share_name(chunk)
        if chunk.text in self._batch or not self._builder.is_wanted(chunk):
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
            if self._builder.store.is_default:
                require_free_disk(self._builder.store.path)
            sizes = self._builder.build(batch, self._quick_fit, self._since_ns)
            self._written += sum(sizes)
            self.report.built += len(sizes)

    def disk_remark(self, to_come: int) -> str:
        if not (to_come and self.report.built):
            return f"{self._written / 2**20:,.0f} MB"
        needed = (to_come + len(self._batch)) * self._written / self.report.built
        return f"{needed / 2**20:,.0f} MB to go"
