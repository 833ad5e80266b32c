"""Online adaptation is a contextual bandit on top of the forecasts, trained by REINFORCE.

Each choice of the policy is drawn at random around its threshold, moved by a linear term. After
the answer, what happened next rewards it. No gold answer is needed.
"""

import math
import random
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from prefetch_rag.prefetch.needs import NEED_GAP_TOKENS, is_near
from prefetch_rag.prefetch.policy import Action, Choice, TokenState
from prefetch_rag.reporting.report import Report

# Each action has one reward for turning out right, and one for turning out wrong.
REWARDS = {
    Action.GENERATE: (0.3, -0.8),
    Action.REUSE: (1.0, -0.5),
    Action.ACCUMULATE: (0.2, -0.3),
    Action.PREFETCH: (1.0, -0.5),
    Action.FETCH_NOW: (1.0, -0.5),
}
LATE_REWARD = -2.0
FEATURES = 6
SHARPNESS = 3.0
LEARNING_RATE = 0.2
BASELINE_RATE = 0.02
MAX_WEIGHT = 8.0


class LinearPolicy(BaseModel):
    """This holds what has been learnt about one choice."""

    weights: list[FiniteFloat] = Field(
        default=[0.0] * FEATURES, min_length=FEATURES, max_length=FEATURES
    )
    baseline: FiniteFloat = 0.0


class SampledChoice(NamedTuple):
    choice: Choice
    at: int
    features: list[float]
    surprise: float
    """This is the outcome less its chance, which is the gradient of its log-likelihood."""


class Bandit(BaseModel):
    answers: int = 0
    leans: dict[Choice, LinearPolicy] = {}

    def learn(self, rewarded: list[tuple[SampledChoice, float]]) -> None:
        self.answers += 1
        for draw, reward in rewarded:
            lean = self.leans.setdefault(draw.choice, LinearPolicy())
            step = LEARNING_RATE * (reward - lean.baseline) * draw.surprise
            pairs = zip(lean.weights, draw.features, strict=True)
            lean.weights = [_clip(weight + step * value, MAX_WEIGHT) for weight, value in pairs]
            lean.baseline += BASELINE_RATE * (reward - lean.baseline)


class Episode:
    """This makes one answer's choices for the bandit, and hands them to `keep` with rewards."""

    def __init__(
        self, bandit: Bandit, keep: Callable[[list[tuple[SampledChoice, float]], Report], None]
    ) -> None:
        self.actions: dict[int, Action] = {}
        self._bandit = bandit
        self._keep = keep
        self.draw: Callable[[], float] = random.Random(bandit.answers).random
        self._draws: list[SampledChoice] = []

    def judge(self, choice: Choice, chance: float, threshold: float, state: TokenState) -> bool:
        if not 0 < threshold < 1:  # the user has ruled one side out
            return chance > threshold
        features, margin = _features(state), _logit(chance) - _logit(threshold)
        weights = self._bandit.leans.get(choice, LinearPolicy()).weights
        lean = sum(weight * value for weight, value in zip(weights, features, strict=True))
        likelihood = 1 / (1 + math.exp(-_clip(SHARPNESS * margin + lean, 30)))
        outcome = self.draw() < likelihood
        self._draws.append(SampledChoice(choice, state.index, features, outcome - likelihood))
        return outcome

    def finish(self, report: Report) -> None:
        decided = {draw.at for draw in self._draws if self.actions[draw.at] in REWARDS}
        rewards = {index: reward_of(self.actions[index], index, report) for index in decided}
        report.reward = fmean(rewards.values()) if rewards else None
        self._keep([(it, rewards[it.at]) for it in self._draws if it.at in decided], report)


def reward_of(action: Action, index: int, report: Report) -> float:
    right, wrong = REWARDS[action]
    if action is Action.GENERATE:
        return wrong if is_near(report.needs, index) else right
    # These are right if high entropy does not come back. A fetch at the need always blocks, but its
    # lateness was charged to the tokens before it: charging it again would teach never to fall
    # back.
    if action in (Action.REUSE, Action.FETCH_NOW):
        return wrong if is_near(report.needs, index + NEED_GAP_TOKENS - 1) else right
    fetch = next((each for each in report.retrievals if each.fired_at >= index), None)
    if action is Action.ACCUMULATE:  # Waiting was wrong if it made the fetch late.
        return wrong if fetch and fetch.wait_s else right
    assert fetch
    if fetch.wait_s:
        return LATE_REWARD
    return wrong if fetch.needed_at is None or fetch.error else right


def _features(state: TokenState) -> list[float]:
    forecast = state.forecast
    assert forecast
    entropy, progress = math.tanh(state.entropy / 2), math.tanh(state.index / 32)
    return [1.0, entropy, progress, forecast.need, forecast.sufficiency, 1 - forecast.clarity]


def _logit(chance: float) -> float:
    chance = min(max(chance, 1e-3), 1 - 1e-3)
    return math.log(chance / (1 - chance))


def _clip(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))
