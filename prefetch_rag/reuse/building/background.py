"""Missed chunks are built while the model is idle, so that use alone fills the store."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import describe
from prefetch_rag.reuse.building.builder import ChunkBuilder
from prefetch_rag.reuse.calibration.fitter import StoppedError
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.scheduling.worker import Priority
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.origins import LIST, Origin
from prefetch_rag.util.files import require_free_disk
from prefetch_rag.util.lru import Lru
from prefetch_rag.util.progress import IN_FOREGROUND

logger = logging.getLogger(__name__)

MAX_WAITING = 1000
# The next request often follows at once, and its retriever needs the cores too.
PAUSE_S = 0.5
FITTING_NOTE = (
    "missed chunks are stored in the background once the model is calibrated, which takes as long "
    "as ten long prompts and resumes in the next process; `prebuild` does it now"
)


class _Miss(NamedTuple):
    since_ns: int
    """A deletion after this time cancels the build."""
    origin: Callable[[], Origin] | None


class BackgroundBuilder:
    def __init__(self, builder: ChunkBuilder) -> None:
        self._failure: str | None = None
        self._builder = builder
        self._quick_fit: QuickFit | None = None
        self._waiting: Lru[Chunk, _Miss] = Lru(MAX_WAITING)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def add(self, match: Match, origin: Callable[[], Origin] | None) -> str | None:
        """Record the ids of a finished call's chunks, and queue those that it missed.

        Return what the caller should know, such as why earlier builds failed.
        """
        store = self._builder.store
        if store.deletions.mark() != match.lease.mark:
            return None
        self._name_hits(match)
        if not (missed := [each for each in match.chunks if not each.entry]):
            return None
        failure, admitted = self._failure, {}
        try:
            self._builder.introduce()
            for each in missed:
                chunk = each.as_chunk(match.prompt)
                if (since_ns := store.admit(chunk, each.retrieved_ns)) is not None:
                    admitted[chunk] = _Miss(since_ns, origin if each.is_retrieved else None)
            self._enqueue(admitted)
        except OSError as error:
            failure = describe(error)
        if failure:
            return f"missed chunks are not being stored: {failure}"
        if not admitted or self._quick_fit or self._builder.is_quick_fit_at_hand():
            return None
        return FITTING_NOTE

    def _name_hits(self, match: Match) -> None:
        """Record the ids of hits, since a document that is ingested again gets new ids."""
        with suppress(OSError):  # a store may be read-only
            for each in match.chunks:
                if (
                    each.entry
                    and each.is_retrieved
                    and (each.sources or each.id != each.key.digest)
                ):
                    self._builder.store.admit(each.as_chunk(match.prompt), each.retrieved_ns)

    def _enqueue(self, chunks: dict[Chunk, _Miss]) -> None:
        with self._lock:
            for chunk, miss in chunks.items():
                self._waiting.put(chunk, miss)
            if chunks and not self._thread:
                self._thread = threading.Thread(
                    target=self._run, name="prefetch-rag build", daemon=True
                )
                self._thread.start()

    def is_busy(self) -> bool:
        return self._thread is not None

    def unfinished(self) -> list[Chunk]:
        return [chunk for chunk, _ in self._waiting.items()]

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        IN_FOREGROUND.set(False)
        self._stopped.wait(PAUSE_S)
        self._quick_fit = None  # its file may have been deleted since the last builds
        while waiting := self._next():
            try:
                self._build(*waiting)
                self._waiting.discard(waiting[0])
                self._failure = None
            except (CancelledError, StoppedError):  # the interpreter or the LLM is ending
                self.stop()
            except Exception as error:
                self._failure = describe(error)
                self._waiting.clear()
                logger.warning("missed chunks were not stored: %s", self._failure)

    def _next(self) -> tuple[Chunk, _Miss] | None:
        with self._lock:
            if self._stopped.is_set() or not (waiting := self._waiting.items()):
                self._thread = None
                return None
            return waiting[-1]

    def _build(self, chunk: Chunk, miss: _Miss) -> None:
        builder = self._builder
        if isinstance(tokenised := builder.tokenise(chunk), str):
            return
        require_free_disk(builder.store.path)
        self._quick_fit = self._quick_fit or builder.calibrated(self._stopped.is_set)
        builder.store.follow_deletions()
        if builder.store.is_forgotten(chunk, miss.since_ns):
            return
        builder.store.share_name(chunk)
        if miss.origin and (origin := miss.origin()) != LIST:
            builder.store.claim(origin, [ChunkKey.of(chunk.text)], time.time_ns())
        if builder.is_wanted(chunk) and not self._stopped.is_set():
            builder.build([tokenised], self._quick_fit, miss.since_ns, Priority.MISS)
