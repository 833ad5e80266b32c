"""Which part of a sequence's KV is approximate."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Staleness(NamedTuple):
    exact_until: int | None = None
    """The first position that holds stored KV, or has seen any."""
    errors: Mapping[int, float] = MappingProxyType({})
    """For each stored token that was not computed again, how far off it probably is."""
    look_alikes: frozenset[int] = frozenset()

    @property
    def is_exact(self) -> bool:
        return self.exact_until is None

    def cut(self, length: int) -> "Staleness":
        if self.exact_until is None or length <= self.exact_until:
            return Staleness()
        errors = {at: error for at, error in self.errors.items() if at < length}
        return Staleness(self.exact_until, errors, self.look_alikes.intersection(errors))

    def extended(self, errors: Mapping[int, float], look_alikes: set[int]) -> "Staleness":
        """With stale tokens behind all of these."""
        first = min(errors, default=None) if self.exact_until is None else self.exact_until
        return Staleness(first, {**self.errors, **errors}, self.look_alikes | look_alikes)

    def without(self, repaired: set[int]) -> "Staleness":
        errors = {at: error for at, error in self.errors.items() if at not in repaired}
        return Staleness(self.exact_until, errors, self.look_alikes - repaired)
