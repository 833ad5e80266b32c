"""The compiled kernels as a back end: Llama-style bf16 models on x86."""

from functools import partial
from typing import Self

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.attention import Step
from prefetch_rag.model.backends.base import Backend, BackendError, Capabilities, LoadRequest
from prefetch_rag.model.backends.compiled.binding import load_kernels
from prefetch_rag.model.backends.compiled.build import KernelError
from prefetch_rag.model.backends.compiled.model import CompiledModel
from prefetch_rag.model.backends.compiled.placing import by_kernel, suits_kernel
from prefetch_rag.model.backends.compiled.weights import why_unsuited
from prefetch_rag.model.backends.cpu import cpu_flags, cpu_identity
from prefetch_rag.model.backends.probe import KernelChoice, judge_kernels
from prefetch_rag.model.backends.selfcheck import check
from prefetch_rag.model.kv_transfer import KVTransfer
from prefetch_rag.model.loading import copy_modules
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.positions import context_window

NEEDS_KERNELS = 'dtype="int8" needs the compiled kernels'


class CompiledBackend(Backend):
    model: CompiledModel

    @classmethod
    def load(cls, request: LoadRequest) -> Self | None:
        is_int8 = request.dtype == torch.int8
        is_bf16 = request.model.dtype == torch.bfloat16 and request.dtype in (None, torch.bfloat16)
        if not (is_bf16 or is_int8):
            return None
        if reason := _why_not(request):
            if is_int8:
                raise PrefetchRagError(f"{NEEDS_KERNELS}, which cannot run this model: {reason}")
            return None
        try:
            return cls._checked(request, is_int8) if is_int8 or cls.is_fastest(request) else None
        except KernelError as error:
            if is_int8:
                raise PrefetchRagError(f"{NEEDS_KERNELS}, but {error}") from error
            message = f"this call ran without the compiled kernels, because {error}"
            raise BackendError(message) from error

    @classmethod
    def is_fastest(cls, request: LoadRequest) -> bool:
        judge = partial(judge_kernels, request.model, load_kernels())
        return measured_once(KernelChoice, _subject(request), judge).is_compiled

    @classmethod
    def _checked(cls, request: LoadRequest, is_int8: bool) -> Self:
        model = request.model
        backend = cls(CompiledModel(model, load_kernels(), is_int8))
        backend.dtype_name = "int8" if is_int8 else "bfloat16"
        backend.description = f"{backend.dtype_name}, compiled kernels"
        backend.capabilities = measured_once(
            Capabilities,
            _subject(request),
            lambda: check(copy_modules(model, model.device, model.dtype), backend, request.sample),
        )
        if reason := backend.capabilities.plain_reason:
            raise KernelError(f"with them, {reason}")
        # They have no plain path for longer texts.
        if backend.capabilities.tuned_length < context_window(model.config):
            raise KernelError("its config names a sliding window that no layer has")
        return backend

    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        return self.model.forward(tokens, steps, shift)

    def place(self, transfer: KVTransfer) -> bool:
        if is_suited := suits_kernel(transfer):
            by_kernel(transfer, self.model.kernels)
        return is_suited


def _why_not(request: LoadRequest) -> str | None:
    if request.device.type == "cpu" and "avx2" in cpu_flags():
        return why_unsuited(request.model)
    return "they run only on x86 CPUs with AVX2, under Linux"


def _subject(request: LoadRequest) -> str:
    return f"{request.fingerprint} {load_kernels().name} {cpu_identity()}"
