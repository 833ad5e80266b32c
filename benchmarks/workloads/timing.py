"""This module times a prompt on stock transformers, with `reuse="off"`, and with stored KV."""

import time
from typing import Any, NamedTuple

from pydantic import BaseModel

from benchmarks.workloads.arm import MAX_NEW_TOKENS, Arm
from benchmarks.workloads.prompts import Prompt
from prefetch_rag.cli.stock import Stock
from prefetch_rag.model.text.chat import Message

WARM_UP = "Describe a ferry. " * 20


class Times(NamedTuple):
    first_token_s: float
    total_s: float


class Timed(BaseModel):
    ours: Times
    off: Times
    stock: Times | None
    is_exact: bool


class Timer:
    def __init__(self, model: str, with_stock: bool, **settings: Any) -> None:
        # With no memory cache, each call reads its chunks' KV from their files.
        self.ours = Arm(model, memory_cap_mb=0, **settings)
        self._off = Arm(model, reuse="off")
        self.ours.llm.invoke(WARM_UP, max_new_tokens=4)
        device, trial = self.ours.llm._engine.device, [Message("user", WARM_UP)]
        self.stock = Stock(model, device, trial) if with_stock else None

    def time(self, prompt: Prompt, ours_first: bool) -> Timed:
        self.ours.llm.prebuild(prompt.chunks)
        messages, times, stock = prompt.messages(), {}, None
        for arm in (self.ours, self._off)[:: 1 if ours_first else -1]:
            began = time.perf_counter()
            report = arm.ask(prompt, messages).report
            total_s = time.perf_counter() - began
            # What the framework spends around the call counts against the first token.
            times[arm] = Times(total_s - report.total_s + (report.ttft_s or 0), total_s), report
        if self.stock:
            chat = [Message(each["role"], each["content"]) for each in messages]
            timed = self.stock.answer(chat, MAX_NEW_TOKENS)
            stock = Times(timed.first_token_s or 0, timed.total_s)
        (ours, report), (off, _) = times[self.ours], times[self._off]
        return Timed(ours=ours, off=off, stock=stock, is_exact=report.exact)
