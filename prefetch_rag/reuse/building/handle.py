"""A feed hands a running `prebuild` its chunks, and a handle shows its progress and its end."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import describe
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.pruning import Listing
from prefetch_rag.util.progress import IN_FOREGROUND
from prefetch_rag.util.threads import in_background

logger = logging.getLogger(__name__)


class Progress(NamedTuple):
    done: int
    total: int | None


class ChunkFeed:
    """A feed hands a build its chunks, and notes each one as the build takes it."""

    def __init__(
        self, items: Iterable[Any], as_chunk: Callable[[Any], Chunk], total: int | None
    ) -> None:
        self.began_ns = time.time_ns()
        self.progress = Progress(0, total)
        self.is_cancelled = False
        self.listed = Listing()
        self._items = items
        self._as_chunk = as_chunk

    def keys_ahead(self) -> set[ChunkKey]:
        """Read all items ahead of the build, which an iterator does not allow."""
        return {ChunkKey.of(self._as_chunk(item).text) for item in self._items}

    def __iter__(self) -> Iterator[Chunk]:
        for done, chunk in enumerate(map(self._as_chunk, self._items), start=1):
            if self.is_cancelled:
                return
            self.listed.add(chunk)
            yield chunk
            self.progress = self.progress._replace(done=done)


class BuildHandle:
    """`prebuild(..., wait=False)` returns this handle on its build."""

    def __init__(self, feed: ChunkFeed, build: Callable[[], BuildReport]) -> None:
        self._feed = feed
        self._outcome: Future[BuildReport] = in_background(lambda: _quietly(build))

    @property
    def progress(self) -> Progress:
        """Count the chunks that are done. The total is `None` for an iterator."""
        return self._feed.progress

    def done(self) -> bool:
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> BuildReport:
        """Wait for the build and return its report, or raise its error or `TimeoutError`."""
        return self._outcome.result(timeout)

    def cancel(self) -> None:
        """Stop after the current step. What is stored stays, and nothing is pruned.

        A quick fit stops after its current prompt, and the next build goes on from there.
        """
        self._feed.is_cancelled = True


def _quietly(build: Callable[[], BuildReport]) -> BuildReport:
    IN_FOREGROUND.set(False)
    try:
        return build()
    except CancelledError:  # the interpreter is ending
        raise
    except Exception as error:  # nobody may ever ask for the result
        logger.warning("a prebuild in the background failed: %s", describe(error))
        raise
