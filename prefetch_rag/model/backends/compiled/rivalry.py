"""This module finds out whether the kernels or torch's own linears are the faster on this CPU."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from prefetch_rag.model.backends.compiled.binding import Kernels
from prefetch_rag.model.backends.compiled.instruction_sets import AMX
from prefetch_rag.model.backends.compiled.weights import wide_matrix
from prefetch_rag.model.backends.cpu import cpu_flags
from prefetch_rag.model.backends.linears import packable
from prefetch_rag.model.backends.probe import cheapest, linears_cost, sample_of, workload_cost

# Packed linears are a second copy of the weights, and leave the rest of a layer to torch.
COMPILED_ALLOWANCE = 1.4
MATRIX_UNITS = {"amx_bf16", "bf16"}


@dataclass
class KernelChoice:
    is_compiled: bool


def judge_kernels(model: Any, kernels: Kernels) -> KernelChoice:
    """Decide whether the kernels are faster than torch's linears for this model on this CPU.

    Only matrix units that oneDNN drives and the kernels do not can beat the kernels.
    """
    has_units = not MATRIX_UNITS.isdisjoint(cpu_flags().split())
    if model.dtype != torch.bfloat16 or not has_units or kernels.instruction_set == AMX.name:
        return KernelChoice(is_compiled=True)
    linears = [linear for _, linear in packable(model)]

    def cost(is_compiled: bool) -> float:
        if not is_compiled:
            return COMPILED_ALLOWANCE * linears_cost(linears, torch.bfloat16, "onednn")
        matrices = [wide_matrix(each.weight) for each in sample_of(linears, torch.bfloat16)]
        sample = [(partial(kernels.multiply, each), each.inputs) for each in matrices]
        return workload_cost(sample, torch.float32)

    return KernelChoice(is_compiled=cheapest([True, False], cost))
