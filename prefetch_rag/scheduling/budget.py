"""The cap on working KV: calls get their room in the order of their arrival."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from prefetch_rag.errors import PrefetchRagError


@dataclass(eq=False)
class Reservation:
    size: int
    cap: float
    granted: Future[None] = field(default_factory=Future)


class KVBudget:
    """Only the model's thread may use it."""

    def __init__(self) -> None:
        self._held = 0
        self._queue: deque[Reservation] = deque()

    def is_wanted(self) -> bool:
        return bool(self._queue)

    @contextmanager
    def place(self, size: int, cap_mb: float) -> Iterator[Reservation]:
        """These bytes are the caller's once the place is granted."""
        place = Reservation(size, cap_mb * 2**20)
        if size > place.cap:
            raise PrefetchRagError(
                f"this call needs {size / 2**20:,.1f} MB of KV, more than working_kv_mb="
                f"{cap_mb:g}: raise that, retrieve fewer chunks or lower max_new_tokens"
            )
        self._queue.append(place)
        self._admit()
        try:
            yield place
        finally:
            if place.granted.done():
                self._held -= place.size
            else:
                self._queue.remove(place)
            self._admit()

    def grow(self, place: Reservation, size: int) -> None:
        """It may pass the cap, because load must not change an answer. Later calls then wait."""
        place.size += size
        self._held += size

    def _admit(self) -> None:
        while self._queue and self._held + self._queue[0].size <= self._queue[0].cap:
            place = self._queue.popleft()
            self._held += place.size
            place.granted.set_result(None)
