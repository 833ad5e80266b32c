"""The policy decides when to fetch and when to join, by token indices and never by the clock."""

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
class TokenState:
    """This is the model's state just before it picks the answer's token number `index`."""

    index: int
    entropy: float
    forecast: Forecast | None = None
    """`None` makes the policy synchronous."""
    name: str = ""
    """The answer has brought up this name, and no chunk is about it."""
    is_due: bool = False
    """That name makes this token a need."""


Judge = Callable[[Choice, float, float, TokenState], bool]


def by_threshold(_choice: Choice, chance: float, threshold: float, _state: TokenState) -> bool:
    return chance > threshold


@dataclass(frozen=True)
class Rules:
    entropy_threshold: float
    budget: int
    fire_threshold: float = 0.5
    reuse_threshold: float = 1.0
    waits: bool = False


class Policy:
    """A policy makes the decisions of one answer."""

    def __init__(self, rules: Rules, first_index: int = 1, judge: Judge = by_threshold) -> None:
        self.needs: list[int] = []
        self.budget = rules.budget
        self._rules = rules
        self._judge = judge
        self._first_index = self._next_need = first_index
        self._fired_at: int | None = None
        self._fired_for = ""  # this is the name that the latest fetch was for
        # This has the token since which a need is expected, and the wait that was asked for then.
        self._expected: tuple[int, int] | None = None

    def decide(self, state: TokenState) -> Action:
        if state.name and state.name == self._fired_for and self._fired_at is None:
            return Action.GENERATE  # a need within the name has used its fetch already
        is_unsure = state.entropy > self._rules.entropy_threshold and state.index >= self._next_need
        if is_unsure or (state.is_due and state.index >= self._first_index):
            return self._meet_need(state)
        if state.forecast and state.index >= self._first_index and self._may_fetch(state):
            return self._look_ahead(state, state.forecast)
        return Action.GENERATE

    def _may_fetch(self, state: TokenState) -> bool:
        is_fresh = self._fired_at is not None and state.index - self._fired_at <= STALE_TOKENS
        return self.budget > 0 and not (is_fresh and state.name in ("", self._fired_for))

    def _meet_need(self, state: TokenState) -> Action:
        may_fetch, has_prefetch = self._may_fetch(state), self._fired_at is not None
        self.needs.append(state.index)
        self._next_need, self._fired_at, self._expected = state.index + NEED_GAP_TOKENS, None, None
        if may_fetch and not self._is_sufficient(state):
            self.budget, self._fired_for = self.budget - 1, state.name
            return Action.FETCH_NOW
        if has_prefetch:
            return Action.USE_PREFETCHED
        return Action.REUSE if may_fetch else Action.GENERATE

    def _look_ahead(self, state: TokenState, forecast: Forecast) -> Action:
        if not self._expected:
            fires = self._judge(Choice.FIRE, forecast.need, self._rules.fire_threshold, state)
            if not fires or self._is_sufficient(state):
                return Action.GENERATE
            self._expected = state.index, forecast.wait
        waited, wait = state.index - self._expected[0], self._expected[1]
        if self._rules.waits and not state.name and waited < MAX_WAIT_TOKENS + UNCLEAR_WAIT_TOKENS:
            wait += UNCLEAR_WAIT_TOKENS * (forecast.clarity < CLEAR)
            if self._judge(Choice.WAIT, 0.75 if waited < wait else 0.25, 0.5, state):
                return Action.ACCUMULATE
        self.budget -= 1
        self._fired_at, self._fired_for, self._expected = state.index, state.name, None
        return Action.PREFETCH

    def _is_sufficient(self, state: TokenState) -> bool:
        if not (state.forecast and state.forecast.sufficiency):
            return False
        threshold = self._rules.reuse_threshold
        return self._judge(Choice.REUSE, state.forecast.sufficiency, threshold, state)
