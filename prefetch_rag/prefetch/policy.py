"""When to fetch and when to join. Decisions hang on token indices, never on the clock."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from prefetch_rag.prefetch.forecast import MAX_WAIT_TOKENS, Forecast
from prefetch_rag.prefetch.needs import NEED_GAP_TOKENS

# After this many tokens the answer has moved on from a prefetch's query.
STALE_TOKENS = 24
CLEAR = 0.7
UNCLEAR_WAIT_TOKENS = 2


class Action(Enum):
    GENERATE = auto()
    ACCUMULATE = auto()
    """A need is expected, and a few more tokens will make a better query."""
    PREFETCH = auto()
    """Start a fetch in the background, in place of any earlier one."""
    USE_PREFETCHED = auto()
    REUSE = auto()
    """Meet a need with what has been fetched already."""
    FETCH_NOW = auto()


class Choice(StrEnum):
    FIRE = auto()
    REUSE = auto()
    WAIT = auto()


@dataclass(frozen=True)
class Moment:
    """The model's state just before it picks the answer's token number `index`."""

    index: int
    entropy: float
    forecast: Forecast | None = None
    """`None` makes the policy synchronous."""


Judge = Callable[[Choice, float, float, Moment], bool]


def by_threshold(_choice: Choice, chance: float, threshold: float, _moment: Moment) -> bool:
    return chance > threshold


@dataclass(frozen=True)
class Rules:
    entropy_threshold: float
    budget: int
    fire_threshold: float = 0.5
    reuse_threshold: float = 1.0
    waits: bool = False


class Policy:
    """The decisions of one answer."""

    def __init__(self, rules: Rules, first_index: int = 1, judge: Judge = by_threshold) -> None:
        self.needs: list[int] = []
        self.budget = rules.budget
        self._rules = rules
        self._judge = judge
        self._first_index = self._next_need = first_index
        self._fired_at: int | None = None
        self._expected: tuple[int, int] | None = None  # since when, and the wait asked for then

    def decide(self, moment: Moment) -> Action:
        if moment.entropy > self._rules.entropy_threshold and moment.index >= self._next_need:
            return self._meet_need(moment)
        if moment.forecast and moment.index >= self._first_index and self._may_fetch(moment):
            return self._look_ahead(moment, moment.forecast)
        return Action.GENERATE

    def _may_fetch(self, moment: Moment) -> bool:
        is_fresh = self._fired_at is not None and moment.index - self._fired_at <= STALE_TOKENS
        return self.budget > 0 and not is_fresh

    def _meet_need(self, moment: Moment) -> Action:
        may_fetch, has_prefetch = self._may_fetch(moment), self._fired_at is not None
        self.needs.append(moment.index)
        self._next_need, self._fired_at, self._expected = moment.index + NEED_GAP_TOKENS, None, None
        if may_fetch and not self._is_sufficient(moment):
            self.budget -= 1
            return Action.FETCH_NOW
        if has_prefetch:
            return Action.USE_PREFETCHED
        return Action.REUSE if may_fetch else Action.GENERATE

    def _look_ahead(self, moment: Moment, forecast: Forecast) -> Action:
        if not self._expected:
            fires = self._judge(Choice.FIRE, forecast.need, self._rules.fire_threshold, moment)
            if not fires or self._is_sufficient(moment):
                return Action.GENERATE
            self._expected = moment.index, forecast.wait
        waited, wait = moment.index - self._expected[0], self._expected[1]
        if self._rules.waits and waited < MAX_WAIT_TOKENS + UNCLEAR_WAIT_TOKENS:
            wait += UNCLEAR_WAIT_TOKENS * (forecast.clarity < CLEAR)
            if self._judge(Choice.WAIT, 0.75 if waited < wait else 0.25, 0.5, moment):
                return Action.ACCUMULATE
        self.budget -= 1
        self._fired_at, self._expected = moment.index, None
        return Action.PREFETCH

    def _is_sufficient(self, moment: Moment) -> bool:
        if not (moment.forecast and moment.forecast.sufficiency):
            return False
        threshold = self._rules.reuse_threshold
        return self._judge(Choice.REUSE, moment.forecast.sufficiency, threshold, moment)
