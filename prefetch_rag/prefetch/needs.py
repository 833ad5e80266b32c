"""A need is a token that wants more text. A curve gives the entropy threshold for their rate."""

from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import Self

import numpy as np
from pydantic import BaseModel

# High entropy comes in bursts. One burst is one need.
NEED_GAP_TOKENS = 8
# A need is predicted this many tokens ahead.
HORIZON_TOKENS = 10
_CURVE_POINTS = 64


def needs_in(entropies: Iterable[float], threshold: float, named: Container[int] = ()) -> list[int]:
    """Return an answer's needs, given the tokens at which a name is due. Token 0 is never one."""
    needs, earliest = [], 1
    for index, entropy in enumerate(entropies):
        if index in named or (index >= earliest and entropy > threshold):
            needs.append(index)
            earliest = index + NEED_GAP_TOKENS
    return needs


def is_near(needs: Iterable[int], index: int) -> bool:
    return any(index < need <= index + HORIZON_TOKENS for need in needs)


class NeedCurve(BaseModel):
    """This holds falling thresholds, and the needs in 1,000 tokens that each gave."""

    thresholds: list[float]
    rates: list[float]

    @classmethod
    def of(cls, answers: Sequence[Sequence[float]]) -> Self:
        """Make the curve from the entropy of each token of some answers."""
        entropies = [entropy for answer in answers for entropy in answer]
        # The thresholds lie closer together at the top, where the usual rates are.
        thresholds = np.quantile(entropies, 1 - np.linspace(0, 1, _CURVE_POINTS) ** 2).tolist()
        counts = (sum(len(needs_in(answer, each)) for answer in answers) for each in thresholds)
        rates = [1000 * count / len(entropies) for count in accumulate(counts, max)]
        return cls(thresholds=thresholds, rates=rates)

    def threshold(self, rate: float) -> float:
        return float(np.interp(rate, self.rates, self.thresholds))


# A model without trained parts gets this. It has the shape of SmolLM2-360M's curve, scaled so that
# the default rate gives the paper's threshold of 2.5 nats.
TYPICAL_CURVE = NeedCurve(
    thresholds=[4.1, 3.1, 2.5, 2.0, 1.3, 0.66, 0.1, 0.0], rates=[0, 2, 10, 22, 45, 82, 114, 131]
)
