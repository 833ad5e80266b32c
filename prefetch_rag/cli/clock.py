"""The clock times each token of `generate`. Its first tick is for the prompt."""

import time
from typing import Any

from transformers.generation.streamers import BaseStreamer


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def put(self, value: Any) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        pass
