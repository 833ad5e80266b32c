"""This module lays the rows of any requests out as one array, which is all that a step uploads."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

T = TypeVar("T")

MAX_REQUESTS, MAX_SCORED = 64, 128


class Inputs(NamedTuple, Generic[T]):
    """These are the lines of that array. Rows that pad a step to its bucket have no table."""

    tokens: T
    positions: T
    homes: T
    """Each row's KV is written here. That is its position, unless the row is a leaf."""
    turns: T
    """Each row is rotated by this position."""
    tables: T
    """This is the address of each row's table of pages."""
    slots: T
    """This is each row's place among the scored rows, or -1."""
    scored: T
    """These are the scored rows, and then -1."""
    starts: T
    """Each block begins at this row. A block's rows share a cache, and attend together."""
    counts: T
    """Each block has this many rows, and the unused ones have 0."""


_PADDING = np.array(Inputs(0, 0, 0, 0, 0, slots=-1, scored=-1, starts=0, counts=0))[:, None]


class Part(NamedTuple):
    """These are one request's rows by rising home, of which the last `keep` are scored."""

    table: int
    tokens: list[int]
    positions: list[int]
    homes: list[int]
    keep: int
    choose: Callable[[Tensor], Tensor] | None = None
    """This chooses tokens from the logits. It needs all the scored rows in one replay."""

    def split(self, count: int) -> tuple["Part", "Part"]:
        later = min(self.keep, len(self.tokens) - count)
        table, tokens, positions, homes, keep, choose = self
        head = tokens[:count], positions[:count], homes[:count]
        tail = tokens[count:], positions[count:], homes[count:]
        return (
            Part(table, *head, keep - later, None if later else choose),
            Part(table, *tail, later, None if later < keep else choose),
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


def unfilled(rows: int) -> np.ndarray:
    """Return a bucket's array. An even length aligns every line alike, so Triton compiles once."""
    return np.empty((len(Inputs._fields), rows + rows % 2), np.int64)


def pack(batch: list[Part], array: np.ndarray, block_rows: int, shift: int) -> int:
    """Lay a batch out as the lines of `Inputs`, and return how many rows it scores."""
    lines: Inputs[list[int]] = Inputs([], [], [], [], [], [], [], [], [])
    for table, tokens, positions, homes, keep, _ in batch:
        row, count, slot = len(lines.tokens), len(tokens), len(lines.scored)
        end = row + count
        lines.tokens.extend(tokens)
        lines.positions.extend(positions)
        lines.homes.extend(homes)
        lines.turns.extend([at + shift for at in positions] if shift else positions)
        lines.tables.extend([table] * count)
        lines.slots.extend([*[-1] * (count - keep), *range(slot, slot + keep)])
        lines.scored.extend(range(end - keep, end))
        lines.starts.extend(starts := range(row, end, block_rows))
        lines.counts.extend([min(block_rows, end - start) for start in starts])
    array[:] = _PADDING
    for number, line in enumerate(lines):
        array[number, : len(line)] = line
    return len(lines.scored)
