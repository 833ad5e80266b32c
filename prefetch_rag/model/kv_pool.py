"""Working KV buffers. Fresh memory costs a page fault every 4 KB, so the last one is kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefetch_rag.model.backends.base import Backend
from prefetch_rag.model.sequence import CAPACITY_UNIT, TunedSequence

SPARE_FACTOR = 2


class SequencePool:
    def __init__(self, backend: Backend, should_preempt: Callable[[], bool]) -> None:
        self._backend = backend
        self._should_preempt = should_preempt
        self._spare: TunedSequence | None = None

    @contextmanager
    def borrow(self, length: int | None = None) -> Iterator[TunedSequence]:
        sequence, self._spare = self._spare, None
        if sequence and length and sequence.kv.shape[3] > SPARE_FACTOR * (length + CAPACITY_UNIT):
            sequence = None  # or under a mixed load, every buffer would grow to the largest
        sequence = sequence or TunedSequence(self._backend, self._should_preempt)
        try:
            yield sequence
        finally:
            sequence.release()
            self._spare = sequence
