"""Writing stored KV into a sequence: decoded, corrected for its place, and turned to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.compiled.binding import Kernels, Placing
from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.prompt import Prompt
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.reuse.drift import Drift, offset_features
from prefetch_rag.reuse.find import Found, Run
from prefetch_rag.store.codec import decode

# A few layers at a time stay in the CPU's cache through all the passes below.
CPU_VALUES_AT_ONCE = 400_000

Placement = tuple[Found, int, Run]


def plan(prompt: Prompt, chunks: list[Found], allowed: range) -> list[Placement]:
    """Which stored rows go to which of the `allowed` positions, with each chunk's order."""
    placements = []
    free = allowed.start
    for order, chunk in enumerate(chunks):
        if chunk.entry is None:
            continue
        for at, row, length in chunk.runs(prompt):
            start, stop = max(at, free), min(at + length, allowed.stop)
            if start < stop:
                placements.append((chunk, order, Run(start, row + start - at, stop - start)))
                free = stop
    return placements


def assemble(
    target: Tensor,
    placements: list[Placement],
    runtime: Runtime,
    drift: Drift,
    question_first: bool,
) -> None:
    assert runtime.rotation
    for chunk, order, (at, row, length) in placements:
        assert chunk.entry
        move = Move(
            chunk.entry.content.tensors,
            slice(row, row + length),
            target[..., at : at + length, :],
            offset_features(range(row, row + length)),
            drift.shifts(order, question_first),
            *runtime.rotation.tables(torch.arange(at, at + length)),
        )
        if runtime.kernels and move.suits_kernel():
            move.by_kernel(runtime.kernels)
        else:
            move.by_torch(runtime.rotation)


class Move(NamedTuple):
    stored: dict[str, Tensor]
    rows: slice
    target: Tensor
    features: Tensor
    shifts: Tensor | None
    cos: Tensor
    sin: Tensor

    def by_torch(self, rotation: Rotation) -> None:
        target = self.target
        stride = max(1, CPU_VALUES_AT_ONCE // target[0].numel()) if target.is_cpu else len(target)
        for first in range(0, len(target), stride):
            layers = slice(first, first + stride)
            kv = decode(self.stored, layers, self.rows, target.device)
            if self.shifts is not None:
                shifts = self.shifts[layers].to(kv).flatten(0, 2)
                features = self.features.to(kv).expand(len(shifts), -1, -1)
                kv.view(-1, *kv.shape[3:]).baddbmm_(features, shifts)
            rotation.turn_(kv[:, 0], self.cos[layers], self.sin[layers])
            target[layers] = kv

    def suits_kernel(self) -> bool:
        """C takes every size on trust, so a file's word for them is not enough."""
        layers, _, heads, count, width = self.target.shape

        def fits(tensor: Tensor | None, dtype: torch.dtype, rows: int) -> bool:
            shape = (layers, 2, heads, rows, width)
            return tensor is not None and (tensor.dtype, tensor.shape) == (dtype, shape)

        return (
            "codes" in self.stored
            and fits(self.stored["codes"][..., self.rows, :], torch.uint8, count)
            and all(fits(self.stored[name], torch.bfloat16, 1) for name in ("low", "step"))
            and (self.shifts is None or fits(self.shifts, torch.float32, self.features.shape[1]))
        )

    def by_kernel(self, kernels: Kernels) -> None:
        layers, _, heads, count, width = self.target.shape
        placing = Placing(
            codes=self.stored["codes"][..., self.rows, :],
            low=self.stored["low"],
            step=self.stored["step"],
            shifts=self.shifts,
            features=self.features,
            cos=self.cos,
            sin=self.sin,
            kv=self.target,
            table_stride=self.cos.stride(0),
            layers=layers,
            heads=heads,
            width=width,
            terms=0 if self.shifts is None else self.features.shape[1],
            stored=self.stored["codes"].shape[3],
            capacity=self.target.stride(2) // width,
            count=count,
            threads=torch.get_num_threads(),
        )
        kernels.place(placing)
