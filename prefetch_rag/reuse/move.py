"""One run of stored rows on its way into the working cache, by torch or by the kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.binding import Kernels, Placing
from prefetch_rag.model.copy_stream import upload
from prefetch_rag.model.positions import Rotation
from prefetch_rag.store.codec import decode


class KVTransfer(NamedTuple):
    stored: dict[str, Tensor]
    rows: slice
    target: Tensor
    features: Tensor
    shifts: Tensor | None
    cos: Tensor
    sin: Tensor

    def by_torch(self, rotation: Rotation, layers: slice) -> None:
        device = self.target.device
        names = self.stored.keys() - {"ids", "ends"}
        kv = decode({name: upload(self.stored[name][layers], device) for name in names}, self.rows)
        if self.shifts is not None:
            shifts = upload(self.shifts[layers], device).flatten(0, 2)
            features = upload(self.features, device).expand(len(shifts), -1, -1)
            kv.view(-1, *kv.shape[3:]).baddbmm_(features, shifts)
        rotation.rotate_(kv[:, 0], self.cos[layers], self.sin[layers])
        self.target[layers] = kv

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
