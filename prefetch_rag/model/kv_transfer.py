"""One run of stored rows on its way into the working cache."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.model.copy_stream import CopyStream, upload
from prefetch_rag.model.positions import Rotation

# A few layers at a time stay in the CPU's cache through all of torch's passes.
CPU_VALUES_AT_ONCE = 400_000
# A GPU computes the first part of the layers while it loads the next.
GPU_PARTS = 4


class KVTransfer(NamedTuple):
    """Decode the rows, add `features @ shifts`, rotate the keys, and write them to `target`."""

    stored: dict[str, Tensor]
    decode: Callable[[dict[str, Tensor], slice], Tensor]
    rows: slice
    target: Tensor
    features: Tensor
    shifts: Tensor | None
    cos: Tensor
    sin: Tensor
    codec: str = ""
    """The name of the one that `decode` is of. A back end may know it."""

    def by_torch(self, rotation: Rotation, layers: slice) -> None:
        device = self.target.device
        names = self.stored.keys() - {"ids", "ends"}
        kv = self.decode(
            {name: upload(self.stored[name][layers], device) for name in names}, self.rows
        )
        if self.shifts is not None:
            shifts = upload(self.shifts[layers], device).flatten(0, 2)
            features = upload(self.features, device).expand(len(shifts), -1, -1)
            kv.view(-1, *kv.shape[3:]).baddbmm_(features, shifts)
        rotation.rotate_(kv[:, 0], self.cos[layers], self.sin[layers])
        self.target[layers] = kv


def transfer_by_layer(transfers: list[KVTransfer], rotation: Rotation, stream: CopyStream) -> None:
    first, largest = transfers[0].target, max(each.target[0].numel() for each in transfers)
    stride = max(1, CPU_VALUES_AT_ONCE // largest if first.is_cpu else len(first) // GPU_PARTS)
    for start in range(0, len(first), stride):
        layers = slice(start, start + stride)
        for transfer in transfers:
            transfer.by_torch(rotation, layers)
        stream.mark_queued(range(len(first))[layers])
