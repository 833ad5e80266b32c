"""The budget caps the KV of running requests, and admits them in the order of their arrival."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from prefetch_rag.errors import PrefetchRagError

# A request may take this share of the free memory. The rest is for the steps themselves.
FREE_SHARE = 0.8


@dataclass(eq=False)
class Reservation:
    size: int
    cap: float
    granted: Future[None] = field(default_factory=Future)


class KVBudget:
    def __init__(self) -> None:
        self.running = 0
        self.free_bytes: Callable[[], float] = lambda: inf
        """This says how much memory the device has left, which other users of it may change."""
        self._held = 0
        self._queue: deque[Reservation] = deque()

    def has_queue(self) -> bool:
        return bool(self._queue)

    @contextmanager
    def reserve(self, size: int, cap_mb: float) -> Iterator[Reservation]:
        """Queue for so many bytes, which are the caller's once the reservation is granted."""
        reservation = Reservation(size, cap_mb * 2**20)
        if size > reservation.cap:
            raise PrefetchRagError(
                f"this call needs {size / 2**20:,.1f} MB of KV, more than working_kv_mb="
                f"{cap_mb:g}: raise that, retrieve fewer chunks or lower max_new_tokens"
            )
        self._queue.append(reservation)
        self._admit()
        try:
            yield reservation
        finally:
            if reservation.granted.done():
                self._held -= reservation.size
                self.running -= 1
            else:
                self._queue.remove(reservation)
            self._admit()

    def resize(self, reservation: Reservation, size: int) -> None:
        """Change a reservation's size, even past the cap, since load must not change an answer.

        Later requests then wait.
        """
        self._held += size - reservation.size
        reservation.size = size

    def _admit(self) -> None:
        """Grant the reservations that fit, in order.

        A request waits for free memory only while there is another that will give some back.
        """
        room = FREE_SHARE * self.free_bytes() if len(self._queue) > (not self.running) else inf
        while self._queue and self._held + self._queue[0].size <= self._queue[0].cap:
            if (room := room - self._queue[0].size) < 0 and self.running:
                return
            reservation = self._queue.popleft()
            self._held += reservation.size
            self.running += 1
            reservation.granted.set_result(None)
