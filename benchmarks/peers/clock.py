"""Timing a transformers model from inside: sooner than any streamer would show its tokens."""

import time
from collections.abc import Callable
from typing import Any

from benchmarks.task import Result


def timed(model: Any, answer: Callable[[], str]) -> Result:
    ticks: list[float] = []
    with model.register_forward_hook(lambda *_: ticks.append(time.perf_counter())):
        start = time.perf_counter()
        text = answer()
    return Result(text, ticks[0] - start, time.perf_counter() - start, len(ticks))
