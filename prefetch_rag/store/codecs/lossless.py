"""The lossless codec stores KV as it was computed."""

import torch
from torch import Tensor

from prefetch_rag.store.codecs.base import Codec, Tensors
from prefetch_rag.store.tensor_file import TensorFile


class LosslessCodec(Codec):
    def encode(self, kv: Tensor, transform: TensorFile | None) -> Tensors:
        return {"kv": kv}

    def decode(self, tensors: Tensors, rows: slice) -> Tensor:
        return tensors["kv"][..., rows, :].clone(memory_format=torch.contiguous_format)
