"""This module drafts tokens for speculative decoding, from where the last ones stood before.

RAG answers copy from their context. Every earlier place of the last token votes for what followed
it, and the longest matches weigh the most.
"""

from collections.abc import Sequence
from functools import cached_property

from prefetch_rag.model.bigrams import Bigrams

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


class Drafter:
    """This class drafts for one growing list of tokens.

    It extends its matches token by token, so a draft takes no longer in a long text.
    """

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._matches: Matches = {}
        self._known = 0

    def draft(self, limit: int, likely: Sequence[int], row_cost: float) -> list[int]:
        """Return the tokens that are known to be `likely` next, and guesses behind them.

        It guesses for as long as the chance that all are right pays for another row, whose share
        of a step's time is `row_cost`.
        """
        draft, chance = list(likely), LIKELY_CHANCE ** len(likely)
        matches, last = self._behind(likely)
        while len(draft) < limit:
            own, token = self._guess(matches, last)
            chance *= own
            if chance * SAVING <= row_cost:
                break
            draft.append(token)
            matches, last = self._extended(matches, last, token), token
        return draft[:limit]

    def match(self, likely: Sequence[int]) -> tuple[int, int]:
        """Return how many of the last tokens stand earlier too, and where that match ends."""
        matches, last = self._behind(likely)
        if matches:
            size = min(max(matches.values()), TOLD_MATCH)
            return size, max(at for at, length in matches.items() if length >= size)
        followers = self._bigrams.followers(last)
        return (1, followers.latest) if followers.total else (0, len(self._ids))

    def _guess(self, matches: Matches, last: int) -> tuple[float, int]:
        """Return the chance that the token with the most votes comes next, and that token."""
        count, best, _ = self._bigrams.followers(last)
        if not count:
            return 0, 0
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
        return MATCH_CHANCES[longest] * votes[best] / total, best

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
