"""`demo` and `compare` measure against `generate`, as transformers ships it."""

import time

import torch

from prefetch_rag.cli.clock import Clock
from prefetch_rag.engine.facade import Engine
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.loading import load_stock
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reporting.comparison import Timed


class Stock:
    """This runs a model in its checkpoint's dtype or in fp32, whichever is faster here."""

    def __init__(self, name: str, device: torch.device, trial: list[Message]) -> None:
        trials = []
        for dtype in (None, torch.float32):
            model, self._tokenizer, *_ = load_stock(name, dtype)
            self.model = model.to(device)
            self.answer([Message("user", "Hello")], 2)  # warm up
            trials.append((self.answer(trial, 6).total_s, self.model))
        self.model = min(trials, key=lambda timed: timed[0])[1]

    def answer(self, messages: list[Message], max_new_tokens: int) -> Timed:
        start, chat = time.perf_counter(), [message.as_dict() for message in messages]
        ids = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return self.go_on(ids, max_new_tokens, start)

    def go_on(self, ids: list[int], max_new_tokens: int, start: float) -> Timed:
        clock, prompt = Clock(), torch.tensor([ids], device=self.model.device)
        options = {"max_new_tokens": max_new_tokens, "do_sample": False, "streamer": clock}
        output = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        answer = output[0, len(ids) :]
        text = self._tokenizer.decode(answer, skip_special_tokens=True)
        # The streamer is handed the prompt first, then each token.
        return Timed(text, clock.ticks[1] - start, time.perf_counter() - start)


def describe_setup(stock: Stock, engine: Engine) -> str:
    device = stock.model.device
    return (
        f"On {cpu_name() if device.type == 'cpu' else device}. "
        f"Stock: {str(stock.model.dtype).removeprefix('torch.')}, its faster dtype here. "
        f"prefetch-rag: {engine.backend_description}."
    )
