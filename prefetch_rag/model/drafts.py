"""This module drafts tokens for speculative decoding, from where the last ones stood before.

RAG answers copy from their context. Every earlier place of the last token votes for what followed
it, and the longest matches weigh the most. Where a back end gives each row's runners-up, they
are weighed in too.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from prefetch_rag.model.bigrams import Bigrams
from prefetch_rag.model.recycling import Recycler

LONGEST_MATCH = 12
# A match that is one token longer has this many times the vote.
VOTE_GROWTH = 5
# By a match's length, this is how often the token behind it comes next if no other has a vote.
MATCH_CHANCES = [0.97 * length / (length + 0.7) for length in range(LONGEST_MATCH + 1)]
_VOTES = [VOTE_GROWTH**length - 1 for length in range(LONGEST_MATCH + 1)]
_LONGER = [min(length + 1, LONGEST_MATCH) for length in range(LONGEST_MATCH + 1)]
# The best token before a repair usually stays the best.
LIKELY_CHANCE = 0.85
# A right draft saves this share of a step: without it, the next step would have drafted too.
SAVING = 0.6
# The prefetch predictor was trained on matches of at most this length.
TOLD_MATCH = 4

# This gives the length of each match of two tokens or more, by the place of the token behind it.
Matches = dict[int, int]


class Leaf(NamedTuple):
    """This is a second guess at a draft's token number `depth`. Nothing is drafted behind it."""

    depth: int
    token: int


class Drafter:
    """This class drafts for one growing list of tokens.

    It extends its matches token by token, so a draft takes no longer in a long text.
    """

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._matches: Matches = {}
        self._known = 0
        self.recycler = Recycler()
        self._guesses: list[tuple[float, bool, int, int]] = []
        """Each guess has its chance, whether the last draft holds it, its depth and its token."""

    def draft(self, limit: int, likely: Sequence[int], row_cost: float) -> list[int]:
        """Return the tokens that are known to be `likely` next, and guesses behind them.

        It guesses for as long as the chance that all are right pays for another row, whose share
        of a step's time is `row_cost`.
        """
        draft, chance = list(likely), LIKELY_CHANCE ** len(likely)
        matches, last = self._behind(likely)
        before, least, self._guesses = [-1, *self._ids[-2:], *likely][-2], row_cost / SAVING, []
        while len(draft) < limit:
            own, token, length = self._guess(matches, last)
            if self.recycler:
                chances = self.recycler.chances((before, last), token, own, length)
                own = chances[token := max(chances, key=chances.__getitem__)]
                self._guesses += [
                    (chance * each, other == token, len(draft), other)
                    for other, each in chances.items()
                    if chance * each > least
                ]
            if (chance := chance * own) <= least:
                break
            draft.append(token)
            matches, before, last = self._extended(matches, last, token), last, token
        return draft[:limit]

    def branched(self, draft: list[int], rows: int) -> tuple[list[int], list[Leaf]]:
        """Share so many rows between the last draft and its leaves, by their chances."""
        given = len(draft) - sum(is_drafted for _, is_drafted, _, _ in self._guesses)
        best = sorted(self._guesses, reverse=True)[: max(0, rows - given)]
        leaves = [Leaf(depth, token) for _, is_drafted, depth, token in best if not is_drafted]
        return draft[: given + len(best) - len(leaves)], leaves

    def match(self, likely: Sequence[int]) -> tuple[int, int]:
        """Return how many of the last tokens stand earlier too, and where that match ends."""
        matches, last = self._behind(likely)
        if matches:
            size = min(max(matches.values()), TOLD_MATCH)
            return size, max(at for at, length in matches.items() if length >= size)
        followers = self._bigrams.followers(last)
        return (1, followers.latest) if followers.total else (0, len(self._ids))

    def _guess(self, matches: Matches, last: int) -> tuple[float, int, int]:
        """Return the chance of the token with the most votes, that token, and the longest match."""
        count, best, _ = self._bigrams.followers(last)
        if not count:
            return 0, 0, 0
        places, each, longest = self._bigrams.places, _VOTES[1], 1
        votes, total = {best: len(places(last, best)) * each}, count * each
        for at, length in matches.items():
            token, more = self._ids[at], _VOTES[length] - each
            votes[token] = (votes.get(token) or len(places(last, token)) * each) + more
            total += more
            if length > longest:
                longest = length
        if len(votes) > 1:
            best = max(sorted(votes), key=votes.__getitem__)
        return MATCH_CHANCES[longest] * votes[best] / total, best, longest

    def _behind(self, likely: Sequence[int]) -> tuple[Matches, int]:
        """Return the matches of the text with these tokens behind it, and its last token."""
        self._catch_up()
        matches, last = self._matches, self._ids[-1]
        for token in likely:
            matches, last = self._extended(matches, last, token), token
        return matches, last

    def _catch_up(self) -> None:
        ids, known, bigrams = self._ids, self._known, self._bigrams
        for at in range(known or len(ids), len(ids)):
            bigrams.add(ids[at - 1], ids[at], at)
        if known < (first := max(1, len(ids) - LONGEST_MATCH)):
            self._matches = {}
        for at in range(max(known, first), len(ids)):
            self._matches = self._extended(self._matches, ids[at - 1], ids[at])
        self._known = len(ids)

    def _extended(self, matches: Matches, last: int, token: int) -> Matches:
        places, end = self._bigrams.places(last, token), len(self._ids) - 1
        return {at + 1: _LONGER[matches.get(at, 1)] for at in places if at < end}

    @cached_property
    def _bigrams(self) -> Bigrams:
        return Bigrams(self._ids)
