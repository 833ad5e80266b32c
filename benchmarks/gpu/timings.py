"""This module times the public class against stock `generate`, and against the memory limit."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.gpu.checks import prompt_ids
from benchmarks.gpu.models import make_prompt, make_tokenizer
from benchmarks.output import print_table
from langchain_prefetch_rag import PredictivePrefetchLLM

CALLS = 8


class Timings:
    """Every answer is timed from its text to its last token, on a prompt of its own."""

    def __init__(self, model: Any, store: str, repeats: int) -> None:
        self._model = model
        self._repeats = repeats
        make = partial(PredictivePrefetchLLM, model=model, tokenizer=make_tokenizer(), store=store)
        self._off = make(reuse="off")
        # The first arm waits for the chunks' files, whatever the device, and keeps them in memory.
        self._arms = {
            "In memory, 15% repaired": make(memory_cap_mb=4096, repair_share=0.15),
            "Default": make(),
            "From disk": make(memory_cap_mb=0),
            'reuse="off"': self._off,
        }

    def first_tokens(self, contexts: list[list[str]]) -> None:
        rows = []
        for chunks in contexts:
            stock_s = self._seconds(partial(self._stock, chunks, 1))
            arms = (partial(_answer, llm, chunks, 1) for llm in self._arms.values())
            ours = (f"{1000 * s:.1f} ms ({stock_s / s:.1f}x)" for s in map(self._seconds, arms))
            rows.append((len(prompt_ids(make_prompt(chunks))), f"{1000 * stock_s:.1f} ms", *ours))
        print_table(["Prompt tokens", "Stock", *self._arms], rows)

    def later_tokens(self, chunks: list[str], tokens: int) -> None:
        """Print the time of a later token, without drafts.

        Random weights repeat themselves, so drafts would flatter these figures.
        """

        def per_token(answer: Callable[[int], object]) -> float:
            whole_s, first_s = (self._seconds(partial(answer, n)) for n in (tokens + 1, 1))
            return (whole_s - first_s) / tokens

        stock_s = per_token(partial(self._stock, chunks))
        one_s = per_token(partial(_answer, self._off, chunks))
        many_s = per_token(partial(_answer, self._off, chunks, calls=CALLS))
        limit_s = self._step_bytes(len(prompt_ids(make_prompt(chunks)))) / self._bandwidth()
        print(
            f"\nA later token takes {1000 * one_s:.2f} ms: {stock_s / one_s:.1f}x stock's speed, "
            f"and {one_s / limit_s:.2f}x the memory limit of {1000 * limit_s:.2f} ms.\n"
            f"{CALLS} calls at once write {CALLS * one_s / many_s:.1f}x as fast as one."
        )

    def _stock(self, chunks: list[str], tokens: int) -> object:
        ids = torch.tensor([prompt_ids(make_prompt(chunks))], device=self._model.device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        return self._model.generate(ids, max_new_tokens=tokens, **options).tolist()

    def _seconds(self, work: Callable[[], object]) -> float:
        """Return the median time of the work, after a run that warms it up."""
        times = []
        for _ in range(1 + self._repeats):
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        return median(times[1:])

    def _bandwidth(self) -> float:
        device = self._model.device
        values = torch.ones(2**29 if device.type == "cuda" else 2**22, device=device)
        return values.nbytes / self._seconds(lambda: float(values.sum()))

    def _step_bytes(self, context: int) -> int:
        model, config = self._model, self._model.config
        weights = [*model.model.layers.parameters(), model.lm_head.weight]
        kv = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * context
        return int(sum(each.nbytes for each in weights) + kv * model.dtype.itemsize)


def _answer(llm: PredictivePrefetchLLM, chunks: list[str], tokens: int, calls: int = 1) -> object:
    prompts: list[Any] = [make_prompt(chunks) for _ in range(calls)]
    return llm.batch(prompts, {"max_concurrency": calls}, max_new_tokens=tokens, drafts=False)
