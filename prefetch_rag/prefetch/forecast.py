"""What a predictor says before each token, and the rule that needs no training."""

from dataclasses import dataclass

MAX_WAIT_TOKENS = 5


@dataclass(frozen=True)
class Forecast:
    need: float
    """The chance of a need within the horizon."""
    sufficiency: float = 0.0
    """The chance that a fetch would add nothing to what the model has."""
    clarity: float = 1.0
    """The chance that the text so far ends with a whole phrase."""
    wait: int = 0
    """This says how many tokens to wait for a better query."""


class EntropyTrend:
    """Predicts a need by carrying the smoothed entropy on along its slope."""

    SMOOTHING = 0.4
    LOOK_AHEAD_TOKENS = 2
    FIRE_THRESHOLD = 0.5

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._level = 0.0

    def forecast(self, entropy: float) -> Forecast:
        slope = self.SMOOTHING * (entropy - self._level)
        self._level += slope
        projected = self._level + self.LOOK_AHEAD_TOKENS * max(slope, 0)
        return Forecast(projected / self._threshold if projected < self._threshold else 1.0)
