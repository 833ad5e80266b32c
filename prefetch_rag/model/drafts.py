"""Guessing the next tokens by looking the last few up: RAG answers copy from their context."""

from collections.abc import Sequence

# Length of the match -> length of the draft. A longer match is likelier to go on.
DRAFT_LENGTHS = {4: 7, 3: 7, 2: 5, 1: 3}
# Where every row costs its full price, only the likeliest tokens are worth one.
SPARING_LENGTHS = {4: 3, 3: 2, 2: 1}


class Drafter:
    """Drafts for one growing list of tokens."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def draft(self, limit: int, likely: Sequence[int] = (), sparingly: bool = False) -> list[int]:
        """The tokens that are known to be `likely` next, and a guess at what follows them."""
        size, start = self.match(likely)
        length = (SPARING_LENGTHS if sparingly else DRAFT_LENGTHS).get(size, 0)
        return [*likely, *self._ids[start : start + length]][:limit]

    def match(self, likely: Sequence[int]) -> tuple[int, int]:
        """How many of the last tokens stand earlier too, and where what followed them begins."""
        ids = self._ids
        for end in range(self._indexed, len(ids)):
            for size in DRAFT_LENGTHS:
                if size <= end:
                    self._follows[tuple(ids[end - size : end])] = end
        self._indexed = len(ids)
        recent = (*ids[-max(DRAFT_LENGTHS) :], *likely)
        for size in DRAFT_LENGTHS:
            if (start := self._follows.get(recent[-size:])) is not None:
                return size, start
        return 0, len(ids)
