"""A predictor makes a forecast before each token. The rule here does so without training."""

from dataclasses import dataclass

from prefetch_rag.prefetch.gap import MIN_LACKING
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

    Neither a name nor rising entropy foretells much alone. They count only if a lead promises a
    chunk, or, for entropy, if the chunks lack half of the question. Other doubt is about wording.
    """

    # A name says which chunk to fetch, so a less likely lead is worth it.
    MIN_GAIN, MIN_GAIN_OF_A_NAME = 0.2, 0.02
    SUFFICIENCY, REUSE_THRESHOLD = 0.9, 0.8
    SMOOTHING = 0.4
    LOOK_AHEAD_TOKENS = 2
    FIRE_THRESHOLD = 0.8

    def __init__(self, threshold: float, is_users: bool = False) -> None:
        """If the threshold `is_users`, any doubt is fetched for unless it follows a chunk."""
        self._threshold, self._is_users = threshold, is_users
        self._level = 0.0

    def forecast(self, entropy: float, signs: Signs) -> Forecast:
        slope = self.SMOOTHING * (entropy - self._level)
        self._level += slope
        projected = self._level + self.LOOK_AHEAD_TOKENS * max(slope, 0)
        doubt = projected / self._threshold if projected < self._threshold else 1.0
        may_help = signs.gain >= self.MIN_GAIN or signs.lacking >= MIN_LACKING
        if not (signs.gain >= self.MIN_GAIN_OF_A_NAME if signs.name else may_help):
            suffices = signs.is_supported or not (self._is_users and entropy > self._threshold)
            return Forecast(signs.gain + 0.05 * doubt, self.SUFFICIENCY * suffices)
        return Forecast(1.0 if signs.name else 0.3 + 0.6 * doubt)
