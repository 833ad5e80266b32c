"""These codecs keep a range for each channel of each head, and a code for each value."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefetch_rag.store.codecs.base import Codec, Tensors
from prefetch_rag.store.tensor_file import TensorFile


class Int8Codec(Codec):
    def encode(self, kv: Tensor, transform: TensorFile | None) -> Tensors:
        codes, ranges = _quantise(kv, 255, 255)
        return {"codes": codes, **ranges}

    def decode(self, tensors: Tensors, rows: slice) -> Tensor:
        return _dequantise(tensors["codes"][..., rows, :], tensors)


class CompactCodec(Codec):
    """A key gets 5 bits and a value 4, because attention is more sensitive to keys."""

    def encode(self, kv: Tensor, transform: TensorFile | None) -> Tensors:
        codes, ranges = _quantise(kv, 31, 15)
        nibbles, fifth = _pack(codes & 15, bits=4), _pack(codes[:, 0] >> 4, bits=1)
        return {"nibbles": nibbles, "fifth": fifth, **ranges}

    def decode(self, tensors: Tensors, rows: slice) -> Tensor:
        width = tensors["low"].shape[-1]
        codes = _unpack(tensors["nibbles"][..., rows, :], bits=4)[..., :width]
        codes[:, 0] += _unpack(tensors["fifth"][..., rows, :], bits=1)[..., :width] * 16
        return _dequantise(codes, tensors)


def _quantise(kv: Tensor, top_key: int, top_value: int) -> tuple[Tensor, Tensors]:
    top = kv.new_tensor([top_key, top_value]).view(2, 1, 1, 1)
    low, high = kv.aminmax(dim=3, keepdim=True)
    # The range is widened by more than bf16's rounding, so no value falls outside it.
    low = (low - low.abs() / 128).bfloat16()
    step = ((high - low) / top * (1 + 1 / 128)).clamp_min(1e-30).bfloat16()
    codes = ((kv - low) / step).round_().clamp_min_(0).minimum(top).to(torch.uint8)
    return codes, {"low": low, "step": step}


def _dequantise(codes: Tensor, ranges: Tensors) -> Tensor:
    kv = codes.float()
    return torch.addcmul(ranges["low"].float(), kv, ranges["step"].float(), out=kv)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Cut the channels into `8 / bits` runs, and give each run its own bits of the bytes."""
    count = 8 // bits
    runs = pad(codes, (0, -codes.shape[-1] % count)).chunk(count, dim=-1)
    shifted = [run << (number * bits) for number, run in enumerate(runs)]
    return torch.stack(shifted).sum(0, dtype=torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1)
