"""A predictor makes a forecast before each token. The rule here does so without training."""

from dataclasses import dataclass

from prefetch_rag.prefetch.signs import Signs

MAX_WAIT_TOKENS = 5


@dataclass(frozen=True)
class Forecast:
    need: float
    """This is the chance of a need within the horizon."""
    sufficiency: float = 0.0
    """This is the chance that a fetch would add nothing to what the model has."""
    clarity: float = 1.0
    """This is the chance that the text so far ends with a whole phrase."""
    wait: int = 0
    """This says how many tokens to wait for a better query."""


class Rule:
    """The rule predicts without training, from the answer's signs and the slope of its entropy.

    Rising entropy alone foretells nothing, so it counts only while the chunks lack a part of the
    question. If they lack none, and the sentence follows a chunk, the doubt is about wording.
    Among several questions, it fetches only for those that lack their chunk.
    """

    MIN_LACKING = 0.2
    SUFFICIENCY, REUSE_THRESHOLD = 0.9, 0.8
    SMOOTHING = 0.4
    LOOK_AHEAD_TOKENS = 2
    FIRE_THRESHOLD = 0.6

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._level = 0.0

    def forecast(self, entropy: float, signs: Signs) -> Forecast:
        slope = self.SMOOTHING * (entropy - self._level)
        self._level += slope
        if signs.is_met:
            return Forecast(0.0, self.SUFFICIENCY)
        if signs.name:
            return Forecast(1.0)
        projected = self._level + self.LOOK_AHEAD_TOKENS * max(slope, 0)
        doubt = projected / self._threshold if projected < self._threshold else 1.0
        if signs.lacking >= self.MIN_LACKING:
            return Forecast(0.3 + 0.6 * doubt)
        return Forecast(0.2 * doubt, self.SUFFICIENCY * signs.is_supported)
