"""This module drafts tokens for speculative decoding, from where the last ones stood before.

RAG answers copy from their context. Every earlier place of the last token votes for what followed
it, and the longest matches weigh the most.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

LONGEST_MATCH = 12
# A match that is one token longer has this many times the vote.
VOTE_GROWTH = 5
# By a match's length, this is how often the token behind it comes next if no other has a vote.
_LENGTHS = np.arange(LONGEST_MATCH + 1)
MATCH_CHANCES = 0.97 * _LENGTHS / (_LENGTHS + 0.7)
# The best token before a repair usually stays the best.
LIKELY_CHANCE = 0.85
# A right draft saves this share of a step: without it, the next step would have drafted too.
SAVING = 0.6
MAX_DRAFT = 8  # with its token, the most rows that the modules replay as a graph
# The prefetch predictor was trained on matches of at most this length.
TOLD_MATCH = 4

Integers = NDArray[np.int64]


class Drafter:
    """This class drafts for one growing list of tokens."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        # It begins with padding that matches no token.
        self._text: Integers = np.full(LONGEST_MATCH, -1)

    def draft(self, limit: int, likely: Sequence[int], row_cost: float) -> list[int]:
        """Return the tokens that are known to be `likely` next, and guesses behind them.

        It guesses for as long as the chance that all are right pays for another row, whose share
        of a step's time is `row_cost`.
        """
        draft, chance = list(likely), LIKELY_CHANCE ** len(likely)
        while len(draft) < min(limit, MAX_DRAFT):
            own, token = self._guess(draft)
            chance *= own
            if chance * SAVING <= row_cost:
                break
            draft.append(token)
        return draft[:limit]

    def match(self, likely: Sequence[int]) -> tuple[int, int]:
        """Return how many of the last tokens stand earlier too, and where that match ends."""
        ends, lengths = self._matches(likely)
        if not len(ends):
            return 0, len(self._ids)
        size = min(int(lengths.max()), TOLD_MATCH)
        return size, int(ends[lengths >= size][-1]) - LONGEST_MATCH

    def _guess(self, draft: list[int]) -> tuple[float, int]:
        ends, lengths = self._matches(draft)
        if not len(ends):
            return 0, 0
        votes: dict[int, int] = {}
        for token, length in zip(self._text[ends].tolist(), sizes := lengths.tolist(), strict=True):
            votes[token] = votes.get(token, 0) + VOTE_GROWTH**length - 1
        best = max(sorted(votes), key=votes.__getitem__)
        return float(MATCH_CHANCES[max(sizes)]) * votes[best] / sum(votes.values()), best

    def _matches(self, draft: Sequence[int]) -> tuple[Integers, Integers]:
        """Return where each earlier match of the last tokens ends in `_text`, and its length."""
        if new := self._ids[len(self._text) - LONGEST_MATCH :]:
            self._text = np.concatenate([self._text, new])
        backwards = [*self._text[-LONGEST_MATCH:].tolist(), *draft][: -LONGEST_MATCH - 1 : -1]
        ends = (self._text[:-1] == backwards[0]).nonzero()[0] + 1
        if not len(ends):
            return ends, ends
        is_same = self._text[ends[:, None] - _LENGTHS[1:]] == backwards
        return ends, is_same.cumprod(1).sum(1)
