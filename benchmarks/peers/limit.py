"""A bound on the arms: memory bandwidth and matrix rate, measured in turn with them."""

import math
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.job import Job
from benchmarks.task import Result
from prefetch_rag.model.backends.compiled.backend import FORMATS
from prefetch_rag.model.backends.compiled.binding import load_kernels
from prefetch_rag.model.backends.compiled.build import KernelError
from prefetch_rag.model.backends.compiled.families import Linear, linears_of
from prefetch_rag.model.backends.compiled.panels import panel_bytes
from prefetch_rag.model.backends.compiled.weights import format_of, wide_matrix
from prefetch_rag.model.loading import DTYPES

WIDTH, STREAMED_ROWS, PRODUCT_ROWS = 1024, 2**18, 384
BYTES_A_VALUE = 2


class Arm:
    """Its first token is a full prefill's, and its one later token a step without drafts."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tokenizer: Any = AutoTokenizer.from_pretrained(job.model)
        self._config: Any = AutoConfig.from_pretrained(job.model)
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(self._config)
        self._body = model.num_parameters(exclude_embeddings=True)
        parts = [
            it for layer in model.model.layers for it in linears_of(layer, model.config).items()
        ]
        format = FORMATS.get(DTYPES.get(job.options.get("dtype", ""), model.dtype))
        self._weight_bytes = sum(
            panel_bytes(*it.shape, format_of(name, format))
            if format
            else BYTES_A_VALUE * math.prod(it.shape)
            for name, it in [*parts, ("head", Linear(model.lm_head))]
        )

        # Whichever code is fastest sets each rate, ours included.
        streamed = torch.ones(STREAMED_ROWS, WIDTH, dtype=torch.bfloat16)
        rows, weights = torch.ones(PRODUCT_ROWS, WIDTH), streamed[: 4 * WIDTH]
        self._readers: list[Callable[[], object]] = [streamed.view(torch.float32).sum]
        self._products: list[Callable[[], object]] = [
            partial(torch.mm, rows.to(dtype), weights.to(dtype).T)
            for dtype in (torch.float32, torch.bfloat16)
        ]
        with suppress(KernelError):
            whole, part = (wide_matrix(it) for it in (streamed, weights))
            self._readers.append(partial(load_kernels().multiply, whole, rows[:1]))
            self._products.append(partial(load_kernels().multiply, part, rows))

    def answer(self, question: str) -> Result:
        bandwidth = BYTES_A_VALUE * STREAMED_ROWS * WIDTH / _least_s(self._readers)
        rate = 2 * PRODUCT_ROWS * WIDTH * 4 * WIDTH / _least_s(self._products)
        messages, config = self._job.messages(question), self._config
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        tokens = len(prompt["input_ids"])
        head = config.num_hidden_layers * config.head_dim
        prefill_s = 2 * tokens * (self._body + tokens * head * config.num_attention_heads) / rate
        kv_bytes = BYTES_A_VALUE * 2 * tokens * head * config.num_key_value_heads
        text = f"{bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s"
        return Result(
            text, prefill_s, prefill_s + (self._weight_bytes + kv_bytes) / bandwidth, tokens=2
        )


def _least_s(ways: list[Callable[[], object]]) -> float:
    return min(min(timeit.repeat(way, number=1, repeat=3)) for way in ways)
