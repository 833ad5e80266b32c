"""When to fetch and when to join. Decisions hang on token indices, never on the clock."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from prefetch_rag.config import PrefetchConfig

DEFAULT_ENTROPY_THRESHOLD = 3.0
# Doubt comes in bursts. One burst is one need.
NEED_GAP_TOKENS = 8
# After this many tokens the answer has moved on from a prefetch's query.
STALE_TOKENS = 24


@dataclass(frozen=True)
class Signals:
    """The model's state just before it picks the answer's token number `index`."""

    index: int
    entropy: float


class Action(Enum):
    GO_ON = auto()
    PREFETCH = auto()
    """Start a fetch in the background, in place of any earlier one."""
    USE_PREFETCHED = auto()
    FETCH_NOW = auto()


class Predictor(Protocol):
    def expects_need(self, signals: Signals) -> bool:
        """Called for every token, in order."""
        ...


class EntropyTrend:
    """Expects a need when smoothed entropy, carried on along its slope, comes near θ."""

    SMOOTHING = 0.4
    LOOK_AHEAD_TOKENS = 2
    NEAR = 0.5

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._level = 0.0

    def expects_need(self, signals: Signals) -> bool:
        slope = self.SMOOTHING * (signals.entropy - self._level)
        self._level += slope
        projected = self._level + self.LOOK_AHEAD_TOKENS * max(slope, 0)
        return projected >= self.NEAR * self._threshold


class Policy:
    """The decisions of one answer. Without a predictor, it is the synchronous baseline."""

    def __init__(
        self, threshold: float, budget: int, predictor: Predictor | None, first_index: int = 0
    ) -> None:
        self._threshold = threshold
        self._budget = budget
        self._predictor = predictor
        self._first_index = self._next_need = first_index
        self._fired_at: int | None = None

    def decide(self, signals: Signals) -> Action:
        if signals.index < self._first_index:
            return Action.GO_ON
        is_expected = self._predictor is not None and self._predictor.expects_need(signals)
        is_needed = signals.entropy > self._threshold and signals.index >= self._next_need
        is_fresh = self._fired_at is not None and signals.index - self._fired_at <= STALE_TOKENS
        can_fetch = self._budget > 0 and not is_fresh

        if is_needed and (can_fetch or self._fired_at is not None):
            self._next_need, self._fired_at = signals.index + NEED_GAP_TOKENS, None
            self._budget -= can_fetch
            return Action.FETCH_NOW if can_fetch else Action.USE_PREFETCHED
        if is_expected and can_fetch:
            self._budget -= 1
            self._fired_at = signals.index
            return Action.PREFETCH
        return Action.GO_ON


def make_policy(config: PrefetchConfig, is_grounded: bool) -> Policy:
    theta = config.entropy_threshold
    theta = DEFAULT_ENTROPY_THRESHOLD if theta is None else theta
    predictor = EntropyTrend(theta) if config.mode == "predictive" else None
    # Before the first token the query is the question, which has just been retrieved for.
    return Policy(theta, config.max_retrievals, predictor, first_index=int(is_grounded))
