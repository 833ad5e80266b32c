"""This module tracks which part of a sequence's KV is approximate."""

from collections.abc import Collection
from typing import NamedTuple


class Staleness(NamedTuple):
    exact_until: int | None = None
    """This is the first position that holds stored KV, or has seen any."""
    stale: frozenset[int] = frozenset()
    """These positions hold stored KV that was not computed again."""

    @property
    def is_exact(self) -> bool:
        return self.exact_until is None

    def cut(self, length: int) -> "Staleness":
        if self.exact_until is None or length <= self.exact_until:
            return Staleness()
        return Staleness(self.exact_until, frozenset(at for at in self.stale if at < length))

    def extended(self, stale: Collection[int]) -> "Staleness":
        """Add stale positions, which must lie behind all those that are known."""
        first = min(stale, default=None) if self.exact_until is None else self.exact_until
        return Staleness(first, self.stale.union(stale))

    def without(self, repaired: Collection[int]) -> "Staleness":
        return Staleness(self.exact_until, self.stale.difference(repaired))
