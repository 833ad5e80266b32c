"""KV at 8 bits a value, with a range of its own for each channel of each head."""

import torch
from torch import Tensor

NAME = "int8"


def encode(kv: Tensor) -> dict[str, Tensor]:
    """From fp32 `[layers, key or value, heads, tokens, width]`, with keys before rotation."""
    low, high = kv.aminmax(dim=3, keepdim=True)
    # The range is widened by more than bf16's rounding, so no value falls outside it.
    low = (low - low.abs() / 128).bfloat16()
    step = ((high - low) / 255 * (1 + 1 / 128)).clamp_min(1e-30).bfloat16()
    codes = ((kv - low) / step).round_().clamp_(0, 255).to(torch.uint8)
    return {"codes": codes, "low": low, "step": step}


def decode(tensors: dict[str, Tensor], layers: slice, rows: slice, device: torch.device) -> Tensor:
    """A part of what was encoded, as a new fp32 tensor."""
    kv = tensors["codes"][layers, :, :, rows].to(device).float()
    low, step = (tensors[name][layers].to(device).float() for name in ("low", "step"))
    return torch.addcmul(low, kv, step, out=kv)
