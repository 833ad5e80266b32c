"""Exact KV for the openings of recent prompts, in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.lru import Lru

MAX_PREFIXES = 64


class Prefix(NamedTuple):
    kv: Tensor
    logits: Tensor | None
    """For the token after it, where it was a whole prompt."""


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class Prefixes:
    def __init__(self, capacity_bytes: float) -> None:
        self._recent: Lru[tuple[int, ...], Prefix] = Lru(capacity_bytes)

    def longest(self, ids: list[int]) -> Prefix | None:
        """The KV of as many leading tokens as a recent prompt shares with `ids`."""
        # The very same tokens come first, so that asking twice gives the same bits.
        if same := self._recent.get(tuple(ids)):
            return same
        matches = [(shared_length(ids, known), known) for known, _ in self._recent.items()]
        length, known = max(matches, default=(0, ()))
        prefix = self._recent.get(known) if length else None
        return Prefix(prefix.kv[..., :length, :], None) if prefix else None

    def keep(self, ids: list[int], kv: Tensor, logits: Tensor | None) -> None:
        kv = kv[..., : len(ids), :]
        size = max(kv.nbytes, int(self._recent.capacity / MAX_PREFIXES))
        if ids and size <= self._recent.capacity:
            self._recent.put(tuple(ids), Prefix(kv.clone(), logits), size)

    def clear(self) -> None:
        self._recent.clear()
