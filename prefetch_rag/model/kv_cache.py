"""A cache is the memory that holds one request's KV."""

from functools import cached_property

import torch
from torch import Tensor

from prefetch_rag.model.kv_layout import own_part

KEYS, VALUES = 0, 1


class KVCache:
    """This is room for `capacity` positions, in which each layer has its own shape.

    Outside of it, KV is always `[layers, key or value, heads, positions, width]`, with the heads
    and the width of the largest layer.
    """

    def __init__(
        self, shapes: list[tuple[int, int]], capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shapes = shapes
        self.capacity = capacity
        self.dtype = dtype
        self.device = device
        self.is_uniform = len(set(shapes)) == 1
        depth = len(shapes) if self.is_uniform else 1
        self.blocks = [
            torch.empty(depth, 2, heads, capacity, width, dtype=dtype, device=device)
            for heads, width in shapes[::depth]
        ]
        """There is one tensor for all layers if they are alike, and otherwise one for each."""

    @cached_property
    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's keys and values, as `[1, heads, capacity, width]`."""
        return [(keys[None], values[None]) for block in self.blocks for keys, values in block]

    def padded_shape(self, rows: int) -> tuple[int, int, int, int, int]:
        heads, widths = zip(*self.shapes, strict=True)
        return len(self.shapes), 2, max(heads), rows, max(widths)

    def new_padded(self, rows: int) -> Tensor:
        """Return a new tensor for the KV of so many rows, as large as the largest layer.

        What smaller layers leave unused is stored with the rest, so it is filled with zeros.
        """
        make = torch.empty if self.is_uniform else torch.zeros
        return make(self.padded_shape(rows), dtype=self.dtype, device=self.device)

    def read(self, start: int, stop: int) -> Tensor:
        if self.is_uniform:
            return self.blocks[0][..., start:stop, :]
        kv = self.new_padded(stop - start)
        for layer, block, shape in zip(kv, self.blocks, self.shapes, strict=True):
            own_part(layer, *shape).copy_(block[0, ..., start:stop, :])
        return kv

    def side(self, side: int, layers: slice, rows: slice) -> Tensor:
        """Return the `KEYS` or `VALUES` of like layers, as `[layers, heads, rows, width]`."""
        if self.is_uniform:
            return self.blocks[0][layers, side, :, rows]
        parts = [block[:, side, :, rows] for block in self.blocks[layers]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, kv: Tensor, at: int, layers: slice = slice(None)) -> None:
        rows = slice(at, at + kv.shape[3])
        if self.is_uniform:
            self.blocks[0][layers, ..., rows, :] = kv
            return
        for layer, block, shape in zip(kv, self.blocks[layers], self.shapes[layers], strict=True):
            block[0, ..., rows, :] = own_part(layer, *shape)

    def share(self, length: int) -> "KVCache":
        """Return the first positions, in a cache that nothing may write to."""
        shared = KVCache(self.shapes, length, self.dtype, self.device)
        shared.restore(self, length)
        return shared

    def restore(self, shared: "KVCache", length: int) -> None:
        for own, its in zip(self.blocks, shared.blocks, strict=True):
            own[..., :length, :] = its[..., :length, :]
