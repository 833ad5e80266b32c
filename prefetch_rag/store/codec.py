"""How KV is written: fp32 `[layers, key or value, heads, tokens, width]`, keys before rotation.

The lossy codecs keep a range for each channel of each head, and a code for each value.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefetch_rag.config import Codec

# The largest code of keys and of values. Attention is the more sensitive to keys.
_TOP_CODES = {"int8": (255, 255), "compact": (31, 15)}


def encode(kv: Tensor, codec: Codec) -> dict[str, Tensor]:
    if codec == "lossless":
        return {"kv": kv}
    top = kv.new_tensor(_TOP_CODES[codec]).view(2, 1, 1, 1)
    low, high = kv.aminmax(dim=3, keepdim=True)
    # The range is widened by more than bf16's rounding, so no value falls outside it.
    low = (low - low.abs() / 128).bfloat16()
    step = ((high - low) / top * (1 + 1 / 128)).clamp_min(1e-30).bfloat16()
    codes = ((kv - low) / step).round_().clamp_min_(0).minimum(top).to(torch.uint8)
    if codec == "int8":
        return {"codes": codes, "low": low, "step": step}
    nibbles, fifth = _pack(codes & 15, bits=4), _pack(codes[:, 0] >> 4, bits=1)
    return {"nibbles": nibbles, "fifth": fifth, "low": low, "step": step}


def decode(tensors: dict[str, Tensor], rows: slice) -> Tensor:
    """Some rows of what was encoded, as a new fp32 tensor."""

    def part(name: str) -> Tensor:
        return tensors[name][..., rows, :]

    if "kv" in tensors:
        return part("kv").clone(memory_format=torch.contiguous_format)
    low, step = (tensors[name].float() for name in ("low", "step"))
    if "codes" in tensors:
        codes = part("codes")
    else:
        codes = _unpack(part("nibbles"), bits=4)[..., : low.shape[-1]]
        codes[:, 0] += _unpack(part("fifth"), bits=1)[..., : low.shape[-1]] * 16
    kv = codes.float()
    return torch.addcmul(low, kv, step, out=kv)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Cut the channels into `8 / bits` runs, and give each run its own bits of the bytes."""
    count = 8 // bits
    runs = pad(codes, (0, -codes.shape[-1] % count)).chunk(count, dim=-1)
    shifted = [run << (number * bits) for number, run in enumerate(runs)]
    return torch.stack(shifted).sum(0, dtype=torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1)
