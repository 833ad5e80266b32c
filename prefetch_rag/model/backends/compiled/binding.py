"""This module mirrors the kernels' C structs and functions."""

import logging
from contextlib import suppress
from ctypes import CDLL, Structure, addressof, byref, c_float, c_int, c_long, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.build import (
    KernelError,
    load_library,
    usable_instruction_sets,
)
from prefetch_rag.model.backends.compiled.instruction_sets import (
    AMX,
    InstructionSet,
    chosen_compiler,
)

logger = logging.getLogger(__name__)


class Format(IntEnum):
    BF16 = 0
    FP16 = 1
    INT8 = 2
    INT4 = 3
    Q8_0 = 4
    Q4_0 = 5
    Q5_0 = 6
    Q4_K = 7
    Q6_K = 8


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Struct(Structure):
    """A struct takes tensors for its pointers, and keeps them alive."""

    def __init__(self, **values: Any) -> None:
        self.held = values
        super().__init__(
            **{name: it.data_ptr() if isinstance(it, Tensor) else it for name, it in values.items()}
        )


class Matrix(Struct):
    _fields_ = (
        *_fields(c_void_p, "weights scales bias"),
        *_fields(c_int, "outputs inputs format"),
    )


class Norm(Struct):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("epsilon", c_float))


class Layer(Struct):
    _fields_ = (
        *_fields(Matrix, "query key value output gate up down"),
        *_fields(Norm, "attention_norm mlp_norm query_norm key_norm after_attention after_mlp"),
        *_fields(c_float, "scaling branch_scale"),
        *_fields(c_int, "number width window activation table is_fp16 is_parallel"),
    )


class Rows(Struct):
    _fields_ = (
        *_fields(c_void_p, "layers positions capacities caches cos sin hidden"),
        *_fields(c_void_p, "packed first second third copies queries states"),
        *_fields(c_int, "start stop depth count watched pairs threads rough"),
    )


class Product(Struct):
    _fields_ = (
        ("matrix", Matrix),
        ("norm", Norm),
        *_fields(c_void_p, "values packed out"),
        *_fields(c_int, "count threads rough"),
        ("coarse", c_void_p),
    )


class Scoring(Struct):
    _fields_ = (
        *_fields(c_void_p, "queries keys out"),
        ("head_stride", c_long),
        *_fields(c_int, "heads group count width threads is_fp16"),
    )


class Placing(Struct):
    _fields_ = (
        *_fields(c_void_p, "codes low step shifts features cos sin kv"),
        ("table_stride", c_long),
        *_fields(c_int, "layers heads width pairs terms stored capacity count threads"),
        *_fields(c_void_p, "basis steps means"),
        ("is_fp16", c_int),
    )


class Quantising(Struct):
    _fields_ = (
        *_fields(c_void_p, "weights panels"),
        *_fields(c_int, "outputs inputs format threads"),
    )


_FUNCTIONS = {
    Rows: "run_layers",
    Product: "run_linear",
    Scoring: "score_keys",
    Placing: "place",
    Quantising: "quantise",
}
_WIDE, _BYTES = {Format.BF16, Format.FP16}, {Format.INT8, Format.Q8_0}
# The matrices of a layer share their packed rows, so they must all be of one of these sets.
# AMX multiplies bf16 faster than VNNI does bytes, and bytes gain only where sums are 16 bits wide.
_ROUGH_FORMATS = {
    "amx": [{Format.FP16}],
    "avx512-vnni": [_WIDE],
    "avx512": [_WIDE, _BYTES],
    "avx2": [_WIDE, _BYTES],
    "neon-dotprod": [_WIDE],
}
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class Kernels:
    """This is one build of the kernels. Making it raises `KernelError` if it cannot be loaded."""

    def __init__(self, instruction_set: InstructionSet, compiler: str) -> None:
        self.instruction_set = instruction_set.name
        self.name = instruction_set.library_name()
        self._library = load_library(instruction_set, compiler)
        with suppress(OSError, AttributeError):  # without OpenMP, they start threads of their own
            lender = CDLL(torch._C.__file__)
            self._library.borrow_threads(*(getattr(lender, name) for name in _OPENMP))

    def run(self, job: Struct) -> None:
        job.threads = torch.get_num_threads()
        getattr(self._library, _FUNCTIONS[type(job)])(byref(job))

    def multiply(
        self,
        matrix: Matrix,
        rows: Tensor,
        norm: Norm | None = None,
        rough: int = 0,
        coarse: Matrix | None = None,
    ) -> Tensor:
        """Take fp32 `[rows, inputs]` through the norm, if any, and the matrix to `[rows, outputs]`.

        The first `rough` rows may be computed in 8 bits. With a `coarse` copy of a 16-bit matrix,
        only each row's highest outputs are the matrix's own.
        """
        packed = rows.new_empty(packed_floats(len(rows), matrix.inputs))
        out = rows.new_empty(len(rows), matrix.outputs)
        tensors = {"values": rows, "packed": packed, "out": out}
        matrices = {"matrix": matrix, "coarse": coarse and addressof(coarse)}
        self.run(Product(norm=norm or Norm(), count=len(rows), rough=rough, **tensors, **matrices))
        return out

    def gains_by_rough_rows(self, formats: set[Format]) -> bool:
        """Say whether layers with these weights compute a rough row sooner than another."""
        return any(formats <= each for each in _ROUGH_FORMATS.get(self.instruction_set, ()))

    def weigh_keys(self, scaling: float, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the attention of fp32 `[heads, group, width]` over a run of one layer's keys."""
        (heads, group, width), count = queries.shape, keys.shape[1]
        out = queries.new_empty(heads, group, count)
        sizes = {"heads": heads, "group": group, "count": count, "width": width}
        tensors = {"queries": queries * scaling, "keys": keys, "out": out}
        self.run(
            Scoring(
                head_stride=keys.stride(0), is_fp16=keys.dtype == torch.float16, **tensors, **sizes
            )
        )
        return out.softmax(-1)


def packed_floats(rows: int, width: int) -> int:
    """Return the room that the rough rows and the others take in whole tiles, with their scales."""
    return (rows + 5 + 15) * (width // 2 + 16)


@cache
def _best_kernels(compiler: str) -> Kernels:
    best, *others = usable_instruction_sets()
    try:
        return Kernels(best, compiler)
    except KernelError as error:
        if best != AMX:
            raise
        kernels = Kernels(others[0], compiler)
        logger.warning("the AMX kernels need gcc 11 or clang 12, and are not used: %s", error)
        return kernels


def load_kernels() -> Kernels:
    return _best_kernels(chosen_compiler())
