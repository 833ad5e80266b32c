"""This module lends the kernels' linears to a model on the plain path, such as a hybrid."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from prefetch_rag.errors import describe
from prefetch_rag.model.backends.base import LoadRequest
from prefetch_rag.model.backends.compiled.binding import Kernels, load_kernels
from prefetch_rag.model.backends.compiled.build import KernelError, usable_instruction_sets
from prefetch_rag.model.backends.compiled.families import SIZE_UNIT, Linear
from prefetch_rag.model.backends.compiled.rivalry import judge_kernels
from prefetch_rag.model.backends.compiled.stand_ins import KernelLinear
from prefetch_rag.model.backends.compiled.weights import own_matrix
from prefetch_rag.model.backends.cpu import cpu_identity
from prefetch_rag.model.backends.linears import packable
from prefetch_rag.model.backends.selfcheck import LENGTH, error_of
from prefetch_rag.model.copying import copy_modules, is_fixed
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.plain_sequence import PlainSequence

logger = logging.getLogger(__name__)

TOLERANCE = 0.1


@dataclass
class Lending:
    pays: bool


def with_kernel_linears(request: LoadRequest, plain: Any) -> Any | None:
    """Return a model that computes what `plain` does, or None if the kernels cannot speed it up.

    Its linears read the checkpoint's 16-bit weights where they lie, and the rest is in the dtype
    of `plain`.
    """
    model, device = request.model, request.device
    is_16_bit = model.dtype.itemsize == 2 and request.dtype in (None, model.dtype)
    if not (is_16_bit and device.type == "cpu" and usable_instruction_sets()) or is_fixed(model):
        return None
    try:
        kernels = load_kernels()
    except KernelError as error:
        logger.warning("this model's linears run without the kernels, because %s", error)
        return None
    lent = copy_modules(
        _replaced(copy_modules(model, device, model.dtype), kernels), device, plain.dtype
    )

    def judge() -> Lending:
        return Lending(
            judge_kernels(model, kernels).is_compiled and _agree(lent, plain, request.sample)
        )

    subject = f"{request.fingerprint} {model.dtype} {plain.dtype} {kernels.name} {cpu_identity()}"
    return lent if measured_once(Lending, subject, judge).pays else None


def _replaced(modules: Any, kernels: Kernels) -> Any:
    for name, linear in list(packable(modules)):
        if linear.in_features % SIZE_UNIT == 0 and linear.weight.dtype.itemsize == 2:
            modules.set_submodule(name, KernelLinear(own_matrix(Linear(linear)), kernels))
    return modules


def _agree(lent: Any, plain: Any, sample: list[int]) -> bool:
    """Compare a prefill and a single token, which hybrids compute in different ways."""

    def scores(model: Any) -> torch.Tensor:
        sequence, last = PlainSequence(model, model.config._attn_implementation, ""), len(ids) - 1
        first = sequence.step(ids[:last], list(range(last)), 1)
        return torch.cat([first, sequence.step(ids[last:], [last], 1)])

    ids = sample[:LENGTH]
    try:
        return bool(error_of(scores(lent), scores(plain)) < TOLERANCE)
    except Exception as error:  # some models reach into their linears
        logger.info("this model's linears run without the kernels: %s", describe(error))
        return False
