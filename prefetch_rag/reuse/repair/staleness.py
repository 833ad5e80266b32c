"""This module tracks which part of a sequence's KV is approximate."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Staleness(NamedTuple):
    exact_until: int | None = None
    """This is the first position that holds stored KV, or has seen any."""
    stale: NDArray[np.int64] = np.empty(0, np.int64)
    """These positions, in rising order, hold stored KV that was not computed again."""

    @property
    def is_exact(self) -> bool:
        return self.exact_until is None

    def cut(self, length: int) -> "Staleness":
        if self.exact_until is None or length <= self.exact_until:
            return Staleness()
        return Staleness(self.exact_until, self.stale[self.stale < length])

    def extended(self, stale: NDArray[np.int64], rough: list[int]) -> "Staleness":
        """Add stale positions behind all that are known, and those that were computed roughly."""
        first = self.exact_until
        if first is None:
            first = min([*stale[:1].tolist(), *rough[:1]], default=None)
        return Staleness(first, np.concatenate([self.stale, stale]))

    def without(self, repaired: list[int]) -> "Staleness":
        return Staleness(self.exact_until, self.stale[~np.isin(self.stale, repaired)])
