"""Ways of fetching mid-answer. They share the loop, the store and the queries."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.arms import Ours, Retriever
from prefetch_rag import PrefetchConfig
from prefetch_rag.config import DEFAULT_NEED_RATE
from prefetch_rag.engine.components import Components
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.prefetch.factory import PrefetcherFactory
from prefetch_rag.prefetch.forecast import Forecast
from prefetch_rag.prefetch.policy import Action, Policy, Rules, TokenState
from prefetch_rag.prefetch.prefetcher import Prefetcher

DEFAULT_RATE = DEFAULT_NEED_RATE
INTERVAL_TOKENS = 12
ONCE, SYNC, INTERVAL, RULE = "retrieve once", "sync", "fixed interval", "untrained rule"
TRAINED, NEVER, BASELINE = "trained", "never fires", "sync, no stored KV"
NO_REUSE = "trained, no reuse"
_CONFIGS: dict[str, dict[str, Any]] = {
    ONCE: {"mode": "off"},
    SYNC: {"mode": "sync"},
    BASELINE: {"mode": "sync"},
    INTERVAL: {"mode": "sync"},
    RULE: {"predictor": "rule"},
    TRAINED: {"mode": "predictive"},
    NO_REUSE: {"reuse_threshold": 1},
    NEVER: {"fire_threshold": 1, "reuse_threshold": 1},
}


class Setup(NamedTuple):
    arm: str
    rate: float = DEFAULT_RATE
    delay_ms: int = 125


class _EveryInterval(Policy):
    def decide(self, state: TokenState) -> Action:
        action = super().decide(replace(state, forecast=None))
        if action is Action.GENERATE and state.index % INTERVAL_TOKENS == 1 and self.budget:
            self.budget, self._fired_at = self.budget - 1, state.index
            return Action.PREFETCH
        return action


class Arm(Ours):
    def __init__(
        self, model: str, retriever: Retriever, setup: Setup, max_new_tokens: int, **config: Any
    ) -> None:
        if setup.rate != DEFAULT_RATE:  # the default budget would cap a higher rate
            config["max_retrievals"] = max_new_tokens
        super().__init__(
            model,
            retriever,
            max_new_tokens=max_new_tokens,
            reuse="off" if setup.arm == BASELINE else "repair",
            prefetch=PrefetchConfig(
                need_rate=setup.rate, look_ahead=False, **_CONFIGS[setup.arm] | config
            ),
        )
        self.forecasting_s = 0.0
        self.explores = True
        self._is_interval = setup.arm == INTERVAL

    def components(self) -> Components:
        adjust = self._adjusted

        class Factory(PrefetcherFactory):
            def prefetcher(self, *arguments: Any) -> Prefetcher | None:
                prefetcher = super().prefetcher(*arguments)
                return prefetcher and adjust(prefetcher)

        return Components(prefetchers=Factory)

    def _adjusted(self, prefetcher: Prefetcher) -> Prefetcher:
        forecaster, theta = prefetcher.forecaster, prefetcher.report.entropy_threshold

        def timed(decoder: Decoder, index: int) -> Forecast | None:
            began = time.perf_counter()
            forecast = forecaster(decoder, index) if forecaster else None
            self.forecasting_s += time.perf_counter() - began
            return forecast

        prefetcher.forecaster = timed
        if prefetcher.episode and not self.explores:
            prefetcher.episode.draw = lambda: 0.5
        if self._is_interval:
            prefetcher.policy = _EveryInterval(Rules(theta or 0, prefetcher.policy.budget))
        return prefetcher
