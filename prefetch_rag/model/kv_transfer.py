"""One run of stored rows on its way into the working cache."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.model.copy_stream import upload
from prefetch_rag.model.positions import Rotation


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
