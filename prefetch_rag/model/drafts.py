"""Speculative decoding by looking the last few tokens up: RAG answers copy from their context."""

from collections.abc import Sequence

LOOKUP_SIZES = (4, 3, 2, 1)
# How often the token behind a match comes next, by the length of the match.
MATCH_CHANCES = (0, 0.28, 0.52, 0.66, 0.7, 0.73, 0.76, 0.8, 0.88)
# The best token before a repair usually stays the best.
LIKELY_CHANCE = 0.85
# A right draft saves this share of a step: without it, the next step would have drafted too.
SAVING = 0.5
MAX_DRAFT = 8  # with its token, the most rows that a CUDA graph takes


class Drafter:
    """Drafts for one growing list of tokens."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def draft(self, limit: int, likely: Sequence[int], row_cost: float) -> list[int]:
        """The tokens that are known to be `likely` next, then guesses for as long as the chance
        that all are right pays for another row. `row_cost` is a row's share of a step's time."""
        draft, chance = list(likely), LIKELY_CHANCE ** len(likely)
        while len(draft) < min(limit, MAX_DRAFT):
            own, token = self._guess(draft)
            chance *= own
            if chance * SAVING <= row_cost:
                break
            draft.append(token)
        return draft[:limit]

    def match(self, likely: Sequence[int]) -> tuple[int, int]:
        """How many of the last tokens stand earlier too, and where what followed them begins."""
        ids = self._ids
        for end in range(self._indexed, len(ids)):
            for size in LOOKUP_SIZES:
                if size <= end:
                    self._follows[tuple(ids[end - size : end])] = end
        self._indexed = len(ids)
        recent = (*ids[-max(LOOKUP_SIZES) :], *likely)
        for size in LOOKUP_SIZES:
            if (start := self._follows.get(recent[-size:])) is not None:
                return size, start
        return 0, len(ids)

    def _guess(self, draft: list[int]) -> tuple[float, int]:
        longest = len(MATCH_CHANCES) - 1
        recent, (size, start) = [*self._ids[-longest:], *draft], self.match(draft)
        while 0 < size < min(longest, start) and self._ids[start - size - 1] == recent[-size - 1]:
            size += 1
        return (MATCH_CHANCES[size], self._ids[start]) if size else (0, 0)
