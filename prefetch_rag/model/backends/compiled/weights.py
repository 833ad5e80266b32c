"""This module hands weights to the kernels: in 16 bits where they lie, or quantised."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.errors import describe
from prefetch_rag.model.backends.compiled.binding import Format, Kernels, Matrix, Quantising
from prefetch_rag.model.backends.compiled.families import Linear
from prefetch_rag.model.backends.compiled.panels import OUTPUTS_AT_ONCE, panel_bytes, panel_memory
from prefetch_rag.model.backends.compiled.stand_ins import KernelLinear
from prefetch_rag.util.files import cache_dir, require_free_disk, write_atomically
from prefetch_rag.util.sealing import SEAL_BYTES, is_sealed, seal_of

logger = logging.getLogger(__name__)

# This changes with the panels' layout, and with how they are rounded.
VERSION = 1
# An output's weights have at most this norm as integers. With what rounding adds, it stays under
# the bound in `wide.h`.
MAX_OUTPUT_NORM = 32_000
# At 4 bits these stay at 8, because they cost the most accuracy for their size.
SENSITIVE = ("key", "value", "head")
# A smaller vocabulary is scored whole.
MIN_VOCABULARY = 16_384


def wide_matrix(weights: Tensor, bias: Tensor | None = None) -> Matrix:
    if weights.dtype != torch.bfloat16:  # a merged adapter needs fp16's finer steps
        weights = weights.half()
    # Each is a power of two, so that all but an output's smallest weights convert exactly.
    parts = weights.split(OUTPUTS_AT_ONCE)
    norms = torch.cat([torch.linalg.vector_norm(it, dim=1, dtype=torch.float32) for it in parts])
    scales = (norms.clamp_min(1e-30) / MAX_OUTPUT_NORM).log2().ceil().exp2()
    format = Format.BF16 if weights.dtype == torch.bfloat16 else Format.FP16
    sizes = {"outputs": len(weights), "inputs": weights.shape[1], "format": format}
    return Matrix(weights=weights.contiguous(), scales=scales, bias=bias, **sizes)


def own_matrix(linear: Linear) -> Matrix:
    """Return a linear's weights at their own precision."""
    if isinstance(linear.module, KernelLinear):
        return linear.module.part(linear.outputs)
    return wide_matrix(linear.weight(), linear.bias())


def coarse_head(model: Any, kernels: Kernels, kept: Path | None) -> Matrix | None:
    """Return a 4-bit copy of a 16-bit output layer, to shortlist the tokens of greedy calls."""
    head = Linear(model.lm_head)
    if isinstance(head.module, KernelLinear) or head.shape[0] < MIN_VOCABULARY:
        return None
    path = kept and kept.with_name(f"{kept.name}-head")
    return next(quantised_matrices([(head, Format.INT4)], kernels, path))


def format_of(part: str, narrowest: Format) -> Format:
    return Format.INT8 if part in SENSITIVE else narrowest


def kept_path(fingerprint: str) -> Path:
    return cache_dir() / f"weights-v{VERSION}" / fingerprint.replace(" ", "-")


def quantised_matrices(
    linears: list[tuple[Linear, Format]], kernels: Kernels, path: Path | None = None
) -> Iterator[Matrix]:
    """Quantise the linears, or read them from `path`, where they are kept with a checksum."""
    sizes = [panel_bytes(*each.shape, format) for each, format in linears]
    parts, view = panel_memory(sizes, SEAL_BYTES)
    if not (path and _read_into(view, path)):
        for (linear, format), panels in zip(linears, parts, strict=True):
            _quantise(linear.weight(), format, panels, kernels)
        if path:
            _keep(view, path)
    for (linear, format), panels in zip(linears, parts, strict=True):
        (outputs, inputs), bias = linear.shape, linear.bias()
        yield Matrix(weights=panels, bias=bias, outputs=outputs, inputs=inputs, format=format)


def _quantise(weights: Tensor, format: Format, panels: Tensor, kernels: Kernels) -> None:
    inputs = weights.shape[1]
    places = panels.split(panel_bytes(OUTPUTS_AT_ONCE, inputs, format))
    for part, place in zip(weights.split(OUTPUTS_AT_ONCE), places, strict=True):
        sizes = {"outputs": len(part), "inputs": inputs, "format": format}
        kernels.run(Quantising(weights=part.float().contiguous(), panels=place, **sizes))


def _read_into(view: memoryview, path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        if file.readinto(view) == len(view) and is_sealed(view):
            return True
        logger.warning("the quantised weights in %s are damaged, and are made anew", path)
    return False


def _keep(view: memoryview, path: Path) -> None:
    view[-SEAL_BYTES:] = seal_of(view[:-SEAL_BYTES])
    try:
        require_free_disk(path, len(view))
        write_atomically(path, view)
    except OSError as error:
        logger.warning("cannot keep the quantised weights in %s: %s", path, describe(error))
