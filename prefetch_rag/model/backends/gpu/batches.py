"""The rows of any requests as one array, which is all that a step uploads."""

from bisect import bisect_left
from collections.abc import Iterator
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


_PADDING = Inputs(0, 0, 0, 0, 0, slots=-1, scored=-1, starts=0, counts=0)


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


def packed(batch: list[Part], rows: int, block_rows: int, shift: int) -> np.ndarray:
    """Lay a batch out as the lines of `Inputs`. Lists are quicker than arrays for a short step."""
    lines: Inputs[list[int]] = Inputs([], [], [], [], [], [], [], [], [])
    for address, capacity, tokens, positions, keep in batch:
        row, count, slot = len(lines.tokens), len(tokens), len(lines.scored)
        end = row + count
        lines.tokens.extend(tokens)
        lines.positions.extend(positions)
        lines.turns.extend([at + shift for at in positions] if shift else positions)
        lines.caches.extend([address] * count)
        lines.capacities.extend([capacity] * count)
        lines.slots.extend([*[-1] * (count - keep), *range(slot, slot + keep)])
        lines.scored.extend(range(end - keep, end))
        lines.starts.extend(starts := range(row, end, block_rows))
        lines.counts.extend(min(block_rows, end - start) for start in starts)
    # An even length aligns every line alike, so that Triton compiles each kernel once.
    length, values = rows + rows % 2, list[int]()
    for line, padding in zip(lines, _PADDING, strict=True):
        values += line + [padding] * (length - len(line))
    return np.array(values, np.int64).reshape(-1, length)
