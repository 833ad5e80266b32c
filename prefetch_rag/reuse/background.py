"""Building missed chunks while the model is idle, so that use alone fills the store."""

import logging
import threading
from concurrent.futures import CancelledError

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import describe
from prefetch_rag.reuse.drift import Drift
from prefetch_rag.reuse.library import Library
from prefetch_rag.util.files import require_free_disk
from prefetch_rag.util.lru import Lru
from prefetch_rag.util.progress import SHOW_PROGRESS

logger = logging.getLogger(__name__)

MAX_WAITING = 1000
# The next request often follows at once, and its retriever needs the cores too.
PAUSE_S = 0.5


class BackgroundBuilder:
    def __init__(self, library: Library) -> None:
        self.failure: str | None = None
        """Why the last builds were given up, if they were."""
        self._library = library
        self._drift: Drift | None = None
        self._waiting: Lru[Chunk, bytes | None] = Lru(MAX_WAITING)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def add(self, chunks: list[Chunk]) -> None:
        """The chunks' ids must be in the store already: one that is forgotten is not built."""
        with self._lock:
            for chunk in chunks:
                self._waiting.put(chunk, self._library.store.last_deletion)
            if chunks and not self._thread:
                self._thread = threading.Thread(
                    target=self._run, name="prefetch-rag build", daemon=True
                )
                self._thread.start()

    def is_busy(self) -> bool:
        return self._thread is not None

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        SHOW_PROGRESS.set(False)
        self._stopped.wait(PAUSE_S)
        self._drift = None  # its file may have been deleted since the last builds
        while waiting := self._next():
            try:
                self._build(*waiting)
                self.failure = None
            except CancelledError:  # the interpreter is ending
                self.stop()
            except Exception as error:
                self.failure = describe(error)
                self._waiting.clear()
                logger.warning("missed chunks were not stored: %s", self.failure)

    def _next(self) -> tuple[Chunk, bytes | None] | None:
        with self._lock:
            if self._stopped.is_set() or not (waiting := self._waiting.items()):
                self._thread = None
                return None
            self._waiting.discard(waiting[-1][0])
            return waiting[-1]

    def _build(self, chunk: Chunk, last_deletion: bytes | None) -> None:
        library = self._library
        if isinstance(tokenised := library.tokenise(chunk), str):
            return
        require_free_disk(library.store.path)
        self._drift = self._drift or library.calibrated()
        if library.store.follow_deletions() != last_deletion:
            return  # another machine may have forgotten it since it was missed
        library.share_name(chunk)
        if library.is_wanted(chunk) and not self._stopped.is_set():
            library.build([tokenised], self._drift)
