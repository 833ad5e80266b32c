"""This back end runs a model on the compiled kernels."""

import timeit
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.attention import Step
from prefetch_rag.model.backends.base import Backend, BackendError, Capabilities, LoadRequest
from prefetch_rag.model.backends.compiled.binding import Format, load_kernels
from prefetch_rag.model.backends.compiled.build import KernelError, usable_instruction_sets
from prefetch_rag.model.backends.compiled.families import why_unsuited
from prefetch_rag.model.backends.compiled.model import CompiledModel
from prefetch_rag.model.backends.compiled.placing import by_kernel, suits_kernel
from prefetch_rag.model.backends.compiled.rivalry import KernelChoice, judge_kernels
from prefetch_rag.model.backends.compiled.stand_ins import KernelLinear
from prefetch_rag.model.backends.compiled.weights import kept_path
from prefetch_rag.model.backends.cpu import cpu_identity
from prefetch_rag.model.backends.selfcheck import check, error_of
from prefetch_rag.model.copying import copy_modules
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.model.loading import DTYPES
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.sequence import TunedSequence

FORMATS = {DTYPES["int8"]: Format.INT8, DTYPES["int4"]: Format.INT4}
# Rounding to 4 bits moves the scores by less than this, and a fault by more.
QUANTISED_TOLERANCE = 0.6
TIMED_ROWS, TIMED_POSITION = 8, 256
# This holds for 8-bit weights. With 16 bits, a rough row saves too little to change a plan.
ROUGH_COST = 0.6


@dataclass
class RowCost:
    share: float


class CompiledBackend(Backend):
    model: CompiledModel
    _source: Any

    @classmethod
    def load(cls, request: LoadRequest) -> Self | None:
        is_asked = request.dtype in FORMATS
        needs = f'dtype="{_dtype_name(request)}" needs the compiled kernels'
        if reason := why_not(request):
            if is_asked:
                raise PrefetchRagError(f"{needs}, which cannot run this model: {reason}")
            return None
        try:
            return cls._checked(request) if is_asked or cls.is_fastest(request) else None
        except KernelError as error:
            if is_asked:
                raise PrefetchRagError(f"{needs}, but {error}") from error
            message = f"this call ran without the compiled kernels, because {error}"
            raise BackendError(message) from error

    @classmethod
    def is_fastest(cls, request: LoadRequest) -> bool:
        judge = partial(judge_kernels, request.model, load_kernels())
        return measured_once(KernelChoice, _subject(request), judge).is_compiled

    @classmethod
    def _checked(cls, request: LoadRequest) -> Self:
        kernels, subject = load_kernels(), _subject(request)
        format = FORMATS.get(request.dtype) if request.dtype else None
        backend = cls(CompiledModel(request.model, kernels, format, kept_path(request.fingerprint)))
        backend._source, backend.dtype_name = request.model, _dtype_name(request)
        if _is_from_gguf(request):
            backend.dtype_name = "+".join(sorted(each.name for each in backend.model.formats))
        backend.description = f"{backend.dtype_name}, compiled kernels ({kernels.instruction_set})"
        backend.capabilities = measured_once(
            Capabilities, subject, partial(backend._check, request)
        )
        if reason := backend.capabilities.plain_reason:
            raise KernelError(f"with them, {reason}")
        if backend.model.has_rough_rows and backend.model.rounds_inputs_to_bytes:
            backend.rough_cost = ROUGH_COST
        backend.row_cost = measured_once(RowCost, subject, backend._time_a_row).share
        return backend

    def _check(self, request: LoadRequest) -> Capabilities:
        if request.dtype not in FORMATS:
            return check(self._plain, self, request.sample)
        # Rounding would hide how the keys turn, so that is found on the whole weights.
        whole = type(self)(CompiledModel(request.model, self.model.kernels))
        capabilities = check(self._plain, whole, request.sample)
        rows = request.sample, list(range(len(request.sample))), len(request.sample)
        scores = (TunedSequence(each).step(*rows) for each in (self, whole))
        if not error_of(*scores) < QUANTISED_TOLERANCE:
            return Capabilities(plain_reason="its quantised scores are far from its own")
        return capabilities

    def _time_a_row(self) -> RowCost:
        sequence = TunedSequence(self)
        start = max(0, min(TIMED_POSITION, self.capabilities.tuned_length - 1 - TIMED_ROWS))
        sequence.reserve(start + 1 + TIMED_ROWS)
        sequence.write(torch.zeros_like(sequence.read(0, start)))

        def seconds(rows: int) -> float:
            step = partial(sequence.step, [0] * rows, list(range(start, start + rows)), rows)
            return min(timeit.repeat(step, number=1, repeat=3))

        return RowCost(max(0, seconds(1 + TIMED_ROWS) / seconds(1) - 1) / TIMED_ROWS)

    @cached_property
    def _plain(self) -> Any:
        return copy_modules(self._source, self.device, self._source.dtype)

    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        return self.model.forward(tokens, steps, shift)

    def place_by_kernel(self, cache: KVCache, run: StoredRows) -> bool:
        target = cache.read(run.at, run.at + run.length)
        if is_suited := suits_kernel(run, target):
            by_kernel(run, target, self.rotation, self.model.kernels)
        return is_suited

    def plain_sequence(self, reason: str) -> PlainSequence:
        if DTYPES.get(self.dtype_name) in FORMATS:
            reason += "; that path reads the unquantised weights"
        return PlainSequence(self._plain, self._source.config._attn_implementation, reason)


def why_not(request: LoadRequest) -> str | None:
    if request.device.type != "cpu" or not usable_instruction_sets():
        return "they run on x86 Linux with AVX2, and on ARM under Linux or macOS"
    if reason := why_unsuited(request.model):
        return reason
    own = request.model.dtype
    is_16_bit = own in (torch.bfloat16, torch.float16) and request.dtype in (None, own)
    if not (is_16_bit or request.dtype in FORMATS or _is_from_gguf(request)):
        return f"they keep a checkpoint's 16-bit weights, and it runs in {_dtype_name(request)}"
    return None


def _is_from_gguf(request: LoadRequest) -> bool:
    return isinstance(request.model.get_output_embeddings(), KernelLinear)


def _dtype_name(request: LoadRequest) -> str:
    return str(request.dtype or request.model.dtype).removeprefix("torch.")


def _subject(request: LoadRequest) -> str:
    return f"{request.fingerprint} {request.model.dtype} {load_kernels().name} {cpu_identity()}"
