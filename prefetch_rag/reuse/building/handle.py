"""A running `prebuild`: its progress, its end, and what it must leave out or prune."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import describe
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.util.progress import SHOW_PROGRESS
from prefetch_rag.util.threads import in_background

logger = logging.getLogger(__name__)


class Progress(NamedTuple):
    done: int
    total: int | None


class ChunkFeed:
    """The chunks of a build, less those that are forgotten before it reaches them."""

    def __init__(
        self, chunks: Iterable[Chunk], total: int | None, delete: Callable[[ChunkKey], object]
    ) -> None:
        self._delete = delete
        self.progress = Progress(0, total)
        self.is_cancelled = False
        self.unseen: set[ChunkKey] = set()
        """Fill it before the build. Whatever stays in it is not among the chunks."""
        self._chunks = chunks
        self._forgotten: set[str | ChunkKey] = set()

    def leave_out(self, ids_and_keys: Iterable[str | ChunkKey]) -> None:
        self._forgotten.update(ids_and_keys)

    def __iter__(self) -> Iterator[Chunk]:
        for done, chunk in enumerate(self._chunks, start=1):
            if self.is_cancelled:
                return
            self.unseen.discard(key := ChunkKey.of(chunk.text))
            if self._forgotten.isdisjoint(names := [key, chunk.id, *chunk.sources]):
                yield chunk
                if not self._forgotten.isdisjoint(names):  # the build may have named it since
                    self._delete(key)
            self.progress = self.progress._replace(done=done)


class BuildHandle:
    """What `prebuild(..., wait=False)` returns."""

    def __init__(self, feed: ChunkFeed, build: Callable[[], BuildReport]) -> None:
        self._feed = feed
        self._outcome: Future[BuildReport] = in_background(lambda: _quietly(build))

    @property
    def progress(self) -> Progress:
        """In chunks. The total is `None` for an iterator."""
        return self._feed.progress

    def done(self) -> bool:
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> BuildReport:
        """Wait for the end. Raises what the build raised, or `TimeoutError`."""
        return self._outcome.result(timeout)

    def cancel(self) -> None:
        """End after the current step, or quick fit. What is stored stays; nothing is pruned."""
        self._feed.is_cancelled = True


def _quietly(build: Callable[[], BuildReport]) -> BuildReport:
    SHOW_PROGRESS.set(False)
    try:
        return build()
    except CancelledError:  # the interpreter is ending
        raise
    except Exception as error:  # nobody may ever ask for the result
        logger.warning("a prebuild in the background failed: %s", describe(error))
        raise
