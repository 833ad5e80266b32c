"""The probe chooses the dtype, the linears and the attention kernel by timing them on this CPU."""

import logging
import math
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prefetch_rag.errors import describe
from prefetch_rag.model.attention import KERNELS
from prefetch_rag.model.backends.linears import LINEARS, fits_half, packable
from prefetch_rag.model.copying import is_fixed

logger = logging.getLogger(__name__)

T = TypeVar("T")
Sample = Sequence[tuple[Callable[[Tensor], Tensor], int]]

# More than a CPU cache holds, because a real step streams its weights from memory.
SAMPLE_WEIGHTS = 48_000_000
# This maps the rows in a step to how many such steps a typical answer has, for writing without
# drafts, writing with them, and reading the prompt.
WORKLOAD = {1: 4, 5: 12, 160: 1}
REPEATS = 3
CLOSE = 1.6


@dataclass
class ComputeConfig:
    dtype: str
    backend: str = "torch"
    attention: str = "fused"

    def __str__(self) -> str:
        return f"{self.dtype}, {self.backend} linears, {self.attention} attention"


def choose_compute_config(
    model: Any, device: torch.device, dtype: torch.dtype | None
) -> ComputeConfig:
    """Find the fastest way to run the model in `dtype`, or else in any that loses nothing."""
    linears = [linear for _, linear in packable(model)]
    if device.type != "cpu" or is_fixed(model) or not linears:
        return ComputeConfig(dtype=_name(dtype or model.dtype))
    dtypes = [dtype] if dtype else list(dict.fromkeys([model.dtype, torch.float32]))
    candidates = [(each, backend) for each in dtypes for backend in ("torch", "onednn")]
    if torch.float32 in dtypes and all(fits_half(linear.weight) for linear in linears):
        candidates.append((torch.float32, "fbgemm-fp16"))
    best_dtype, backend = cheapest(candidates, lambda candidate: linears_cost(linears, *candidate))
    attention = _fastest_attention(best_dtype)
    return ComputeConfig(dtype=_name(best_dtype), backend=backend, attention=attention)


def cheapest(candidates: list[T], cost: Callable[[T], float]) -> T:
    """Return the cheapest candidate. Close ones are timed again, so no busy moment decides."""
    costs = {each: cost(each) for each in candidates}
    for _ in range(REPEATS):
        close = [each for each in costs if costs[each] < CLOSE * min(costs.values())]
        for each in close if len(close) > 1 else []:
            costs[each] = min(costs[each], cost(each))
    return min(costs, key=costs.__getitem__)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def linears_cost(linears: list[nn.Linear], dtype: torch.dtype, backend: str) -> float:
    try:
        sample = [(LINEARS[backend](each), each.in_features) for each in sample_of(linears, dtype)]
        return workload_cost(sample, dtype)
    except (RuntimeError, AttributeError) as error:
        logger.info("no %s linears in %s here: %s", backend, dtype, describe(error))
        return math.inf


def sample_of(linears: list[nn.Linear], dtype: torch.dtype) -> list[nn.Linear]:
    sample, weights = [], 0
    for linear in linears:
        copy = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
        copy.weight = nn.Parameter(linear.weight.detach().to("cpu", dtype), requires_grad=False)
        sample.append(copy)
        if (weights := weights + linear.weight.numel()) >= SAMPLE_WEIGHTS:
            break
    return sample


def workload_cost(sample: Sample, dtype: torch.dtype) -> float:
    return sum(steps * _time(sample, rows, dtype) for rows, steps in WORKLOAD.items())


def _time(sample: Sample, rows: int, dtype: torch.dtype) -> float:
    inputs = {width: torch.ones(rows, width, dtype=dtype) for _, width in sample}
    return _fastest(lambda: [linear(inputs[width]) for linear, width in sample])


@cache
def _fastest_attention(dtype: torch.dtype) -> str:
    """Return the fastest attention kernel. No model affects that, so a process times it once."""
    return cheapest(list(KERNELS), lambda kernel: _attention_cost(kernel, dtype))


def _attention_cost(kernel: str, dtype: torch.dtype) -> float:
    queries, keys = (torch.ones(1, 8, rows, 64, dtype=dtype) for rows in (192, 1000))
    mask = torch.zeros(192, 1000, dtype=dtype)
    return _fastest(lambda: [KERNELS[kernel](queries, keys, keys, mask, 0.125) for _ in range(4)])


def _fastest(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=REPEATS))
