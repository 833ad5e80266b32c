"""This module moves stored KV into a request's cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.positions import Rotation

# torch makes several passes over these values. On a CPU they should stay in its cache meanwhile.
CPU_VALUES_AT_ONCE, GPU_VALUES_AT_ONCE = 400_000, 32_000_000


class StoredRows(NamedTuple):
    """This is a run of a stored chunk's rows, with the position that its first row goes to.

    Placing it means to decode the rows, add `features @ shifts`, and rotate the keys.
    """

    stored: dict[str, Tensor]
    decode: Callable[[dict[str, Tensor], slice], Tensor]
    rows: slice
    at: int
    features: Tensor
    shifts: Tensor | None
    codec: str
    """This names the codec that `decode` belongs to. A back end may have a kernel for it."""

    @property
    def length(self) -> int:
        return int(self.rows.stop - self.rows.start)

    def tables(self, rotation: Rotation) -> tuple[Tensor, Tensor]:
        return rotation.tables(torch.arange(self.at, self.at + self.length))


def place_by_torch(runs: list[StoredRows], cache: KVCache, rotation: Rotation) -> None:
    """Place runs of any codec, a few layers at a time. Their tensors are on the cache's device."""
    _, _, heads, rows, width = cache.padded_shape(max(run.length for run in runs))
    at_once = CPU_VALUES_AT_ONCE if cache.device.type == "cpu" else GPU_VALUES_AT_ONCE
    stride = max(1, at_once // (2 * heads * rows * width))
    tables = [run.tables(rotation) for run in runs]
    for start in range(0, len(cache.shapes), stride):
        layers = slice(start, start + stride)
        for run, (cos, sin) in zip(runs, tables, strict=True):
            names = run.stored.keys() - {"ids", "ends"}
            kv = run.decode({name: run.stored[name][layers] for name in names}, run.rows)
            if run.shifts is not None:
                shifts = run.shifts[layers].flatten(0, 2)
                features = run.features.expand(len(shifts), -1, -1)
                kv.view(-1, *kv.shape[3:]).baddbmm_(features, shifts)
            rotation.rotate_(kv[:, 0], cos[layers], sin[layers])
            cache.write(kv, run.at, layers)
