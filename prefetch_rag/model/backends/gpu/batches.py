"""The rows of any requests as one array, which is all that a step uploads."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

MAX_REQUESTS, MAX_SCORED = 64, 128


class Inputs(NamedTuple, Generic[T]):
    """The lines of that array. Rows that pad a step to its bucket have no cache."""

    tokens: T
    positions: T
    turns: T
    """The position by which each row is rotated."""
    caches: T
    """The address of each row's cache."""
    capacities: T
    slots: T
    """Each row's place among the scored rows, or -1."""
    scored: T
    """The scored rows, and then -1."""
    starts: T
    """The first row of each block. A block's rows share a cache, and attend together."""
    counts: T
    """The number of rows in each block, and then 0."""


class Part(NamedTuple):
    """One request's rows in rising order of position, of which the last `keep` are scored."""

    address: int
    capacity: int
    tokens: list[int]
    positions: list[int]
    keep: int

    def split(self, count: int) -> tuple["Part", "Part"]:
        later = min(self.keep, len(self.tokens) - count)
        cache, tokens, positions = self[:2], self.tokens, self.positions
        return (
            Part(*cache, tokens[:count], positions[:count], self.keep - later),
            Part(*cache, tokens[count:], positions[count:], later),
        )


def batches_of(parts: list[Part], max_rows: int) -> Iterator[list[Part]]:
    """Cut the rows into batches that each fit one replay. A row needs only those before it."""
    batch, rows, scored = list[Part](), max_rows, MAX_SCORED
    for part in parts:
        while part.tokens:
            count = min(rows, len(part.tokens) - max(0, part.keep - scored))
            if count and len(batch) < MAX_REQUESTS:
                taken, part = part.split(count)
                batch.append(taken)
                rows, scored = rows - count, scored - taken.keep
            else:
                yield batch
                batch, rows, scored = [], max_rows, MAX_SCORED
    yield batch


def bucket_of(batch: list[Part], buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, sum(len(part.tokens) for part in batch))]


def max_blocks(rows: int, block_rows: int) -> int:
    """Return how many blocks a bucket can have. Each request may leave its last one part empty."""
    return min(rows, rows // block_rows + MAX_REQUESTS)


def packed(
    batch: list[Part], rows: int, block_rows: Callable[[int], int], shift: int
) -> np.ndarray:
    # An even length aligns every line alike, so that Triton compiles each kernel once.
    array = np.zeros((len(Inputs._fields), rows + rows % 2), np.int64)
    inputs, size = Inputs(*array), block_rows(rows)
    inputs.slots[:] = inputs.scored[:] = -1
    row = block = slot = 0
    for address, capacity, tokens, positions, keep in batch:
        end = row + len(tokens)
        inputs.tokens[row:end], inputs.positions[row:end] = tokens, positions
        inputs.caches[row:end], inputs.capacities[row:end] = address, capacity
        inputs.slots[end - keep : end] = np.arange(slot, slot + keep)
        inputs.scored[slot : slot + keep] = np.arange(end - keep, end)
        for start in range(row, end, size):
            inputs.starts[block], inputs.counts[block] = start, min(size, end - start)
            block += 1
        row, slot = end, slot + keep
    inputs.turns[:] = inputs.positions + shift
    return array
