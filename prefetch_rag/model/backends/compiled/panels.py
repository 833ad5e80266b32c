"""This module lays quantised weights out in the panels that `kernels/panels.h` describes."""

import mmap
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefetch_rag.model.backends.compiled.binding import Format

PANEL = 32
OUTPUTS_AT_ONCE = 32 * PANEL
_FP16_EXPONENT = 0x7C00


class Block(NamedTuple):
    inputs: int
    size: int
    """This many bytes hold one output's weights for those inputs."""
    scales: slice = slice(0, 2)
    """A GGUF block has its 16-bit scales in these bytes, and its words in the others."""
    words: slice = slice(2, None)


BLOCKS = {
    Format.INT8: Block(32, 34),
    Format.INT4: Block(32, 18),
    Format.Q8_0: Block(32, 34),
    Format.Q4_0: Block(32, 18),
    Format.Q5_0: Block(32, 22),
    Format.Q4_K: Block(256, 144, slice(0, 4), slice(4, None)),
    Format.Q6_K: Block(256, 210, slice(208, None), slice(0, 208)),
}


def panel_bytes(outputs: int, inputs: int, format: Format) -> int:
    return (outputs + -outputs % PANEL) * inputs // BLOCKS[format].inputs * BLOCKS[format].size


def panel_memory(sizes: list[int], spare: int = 1) -> tuple[list[Tensor], memoryview]:
    """Return tensors of these many bytes, and the memory that holds them and `spare` bytes more.

    They lie together in large pages, which makes reading through them quicker.
    """
    memory = mmap.mmap(-1, sum(sizes) + spare, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    parts = [whole[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return parts, memoryview(memory)


def repack(rows: NDArray[np.uint8], format: Format, panels: Tensor) -> bool:
    """Move rows of GGUF blocks into panels, and say whether all their scales are finite."""
    block = BLOCKS[format]
    rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0))) if len(rows) % PANEL else rows
    blocks = rows.reshape(len(rows) // PANEL, PANEL, -1, block.size)
    scales: NDArray[Any] = blocks[..., block.scales].view(np.uint16)
    words: NDArray[Any] = blocks[..., block.words].view(np.uint32)
    places = panels.numpy().reshape(len(blocks), -1, PANEL * block.size)
    targets = np.split(places, [PANEL * 2 * scales.shape[-1]], axis=-1)
    for source, target in zip((scales, words), targets, strict=True):
        moved = source.transpose(0, 2, 3, 1)
        target.view(source.dtype).reshape(moved.shape)[...] = moved
    return bool((scales & _FP16_EXPONENT != _FP16_EXPONENT).all())
