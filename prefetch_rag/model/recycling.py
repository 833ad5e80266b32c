"""Token Recycling drafts from what the model thought likely when it last saw the same token.

The published method keeps one table for all calls. Here a table belongs to one call, so neither
the speed of a call nor its report can show anything of another's text.
"""

from collections.abc import Sequence

from prefetch_rag.model.scores import RUNNERS_UP

# These weights were chosen on SmolLM2-135M's answers to ASQA. A match keeps this share of its own
# chance, which leaves rows for other tokens. It keeps less if it is short and the model has a view.
MATCH_WEIGHT, SHORT_MATCH_WEIGHT, SHORT_MATCH = 0.75, 0.45, 2
# The model's probabilities were for another place in the text.
RECYCLED_WEIGHT = 0.8


class Recycler:
    def __init__(self) -> None:
        self._views: dict[int | tuple[int, int], Sequence[float]] = {}
        """These are the latest runners-up behind each token, and behind each pair of tokens."""

    def __bool__(self) -> bool:
        return bool(self._views)

    def learn(self, pairs: list[tuple[int, int]], views: Sequence[Sequence[float]]) -> None:
        """Keep each row's runners-up, by its token and the one before it. Early rows win.

        Rows whose draft was wrong count too, and they are most of what the table holds.
        """
        for pair, view in zip(pairs[::-1], views[::-1], strict=True):
            self._views[pair] = self._views[pair[1]] = view

    def chances(
        self, pair: tuple[int, int], token: int, own: float, length: int
    ) -> dict[int, float]:
        """Return the chances of what may follow a pair. A match has given `token` its `own`."""
        if not (view := self._views.get(pair) or self._views.get(pair[1])):
            return {token: MATCH_WEIGHT * own}
        own *= MATCH_WEIGHT if length > SHORT_MATCH else SHORT_MATCH_WEIGHT
        rest = RECYCLED_WEIGHT * (1 - own)
        chances = {int(view[at]): rest * view[at + RUNNERS_UP] for at in range(RUNNERS_UP)}
        chances[token] = chances.get(token, 0) + own
        return chances
