"""KV as it was computed."""

import torch
from torch import Tensor


class LosslessCodec:
    def encode(self, kv: Tensor) -> dict[str, Tensor]:
        return {"kv": kv}

    def decode(self, tensors: dict[str, Tensor], rows: slice) -> Tensor:
        return tensors["kv"][..., rows, :].clone(memory_format=torch.contiguous_format)
