"""This index says which tokens have followed a token in a growing text, and where."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np


class Followers(NamedTuple):
    total: int = 0
    commonest: int = -1
    """Of tokens that are equally common, this is the lowest."""
    latest: int = 0
    """This is the place of the last of them."""


class Bigrams:
    """This indexes a text's token pairs. It sorts them once, so no look-up searches the text."""

    def __init__(self, ids: list[int]) -> None:
        text = np.array(ids, np.int64)
        self._base = base = int(text.max()) + 1
        keys = np.sort((text[:-1] * base + text[1:]) * len(text) + np.arange(1, len(text)))
        pairs, places = np.divmod(keys, len(text))
        starts = np.flatnonzero(np.diff(pairs, prepend=-1))
        firsts, seconds = np.divmod(pairs[starts], base)
        counts = np.diff(starts, append=len(pairs))
        groups = np.flatnonzero(np.diff(firsts, prepend=-1))
        ranks = np.maximum.reduceat(counts * base + base - 1 - seconds, groups)
        latest = np.maximum.reduceat(places, starts[groups])
        summaries = np.add.reduceat(counts, groups), base - 1 - ranks % base, latest
        # Single items are read several times as quickly from a memory view as from an array.
        self._pairs, self._sorted_places, self._firsts = (
            pairs.data,
            places.data,
            firsts[groups].data,
        )
        self._summaries = [each.data for each in summaries]
        self._places: dict[tuple[int, int], list[int]] = {}
        self._followers: dict[int, Followers] = {}

    def places(self, first: int, second: int) -> list[int]:
        """Return each place at which `second` follows `first`."""
        if (places := self._places.get((first, second))) is None:
            pair, pairs = first * self._base + second if second < self._base else -1, self._pairs
            own = self._sorted_places[bisect_left(pairs, pair) : bisect_right(pairs, pair)]
            places = self._places[first, second] = own.tolist()
        return places

    def followers(self, token: int) -> Followers:
        if not (followers := self._followers.get(token)):
            at, (totals, commonest, latest) = bisect_left(self._firsts, token), self._summaries
            is_known = at < len(self._firsts) and self._firsts[at] == token
            followers = (
                Followers(totals[at], commonest[at], latest[at]) if is_known else Followers()
            )
            self._followers[token] = followers
        return followers

    def add(self, first: int, second: int, at: int) -> None:
        (places := self.places(first, second)).append(at)
        total, commonest, _ = self.followers(first)
        if not total or (len(places), -second) > (len(self.places(first, commonest)), -commonest):
            commonest = second
        self._followers[first] = Followers(total + 1, commonest, at)
