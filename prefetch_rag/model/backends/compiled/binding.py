"""The C structs and functions, as Python sees them."""

from ctypes import POINTER, Structure, c_float, c_int, c_long, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.build import chosen_compiler, load_library


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Struct(Structure):
    """Takes tensors for its pointers, and keeps them alive."""

    def __init__(self, **values: Any) -> None:
        self.held = values
        super().__init__(**{name: address(value) for name, value in values.items()})


def address(value: Any) -> Any:
    return value.data_ptr() if isinstance(value, Tensor) else value


class Matrix(Struct):
    _fields_ = (
        *_fields(c_void_p, "weights scales bias"),
        *_fields(c_int, "outputs inputs is_int8"),
    )


class Layer(Struct):
    _fields_ = (
        *_fields(Matrix, "query key value output gate up down"),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        *_fields(c_float, "epsilon scaling"),
        *_fields(c_int, "number width window is_rotary"),
    )


class Rows(Struct):
    _fields_ = (
        *_fields(c_void_p, "positions capacities caches cos sin hidden packed first second"),
        *_fields(c_int, "count watched threads"),
    )


class Placing(Struct):
    _fields_ = (
        *_fields(c_void_p, "codes low step shifts features cos sin kv"),
        ("table_stride", c_long),
        *_fields(c_int, "layers heads width terms stored capacity count threads"),
    )


class Kernels:
    """Raises `KernelError`."""

    def __init__(self, compiler: str) -> None:
        self.name, library = load_library(compiler)
        at = c_void_p
        signatures = {
            "run_layer": (POINTER(Layer), POINTER(Rows), at, at, c_int),
            "run_linear": (POINTER(Matrix), at, c_int, at, c_float, at, at, c_int),
            "score_keys": (at, at, c_long, c_int, c_int, c_int, c_int, at, c_int),
            "place": (POINTER(Placing),),
        }
        for name, arguments in signatures.items():
            function = getattr(library, name)
            function.argtypes, function.restype = arguments, None
        self.run_layer, self.place = library.run_layer, library.place
        self._library = library

    def multiply(
        self, matrix: Matrix, rows: Tensor, norm: Tensor | None = None, epsilon: float = 0
    ) -> Tensor:
        """fp32 `[rows, inputs]`, normalised first if there is a norm, to `[rows, outputs]`."""
        packed = rows.new_empty(packed_floats(len(rows), matrix.inputs))
        out = rows.new_empty(len(rows), matrix.outputs)
        arguments = (matrix, rows, len(rows), norm, epsilon, packed, out, torch.get_num_threads())
        self._library.run_linear(*map(address, arguments))
        return out

    def weigh_keys(self, scaling: float, queries: Tensor, keys: Tensor) -> Tensor:
        """The attention of fp32 `[heads, group, width]` over a run of one layer's keys."""
        heads, group, width = queries.shape
        scaled, out = queries * scaling, queries.new_empty(heads, group, keys.shape[1])
        arguments = (scaled, keys, keys.stride(0), heads, group, keys.shape[1], width, out)
        self._library.score_keys(*map(address, arguments), torch.get_num_threads())
        return out.softmax(-1)


def packed_floats(rows: int, width: int) -> int:
    """Room for the rows in whole tiles, with their scales."""
    return (rows + 5) * (width // 2 + 16)


_kernels_from = cache(Kernels)


def load_kernels() -> Kernels:
    return _kernels_from(chosen_compiler())
