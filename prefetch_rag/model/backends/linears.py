"""These linear layers lay their weights out once for this CPU's matrix kernels.

Both packed kinds use private torch ops. The probe skips one that is missing or fails.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# Any value above 1 selects oneDNN's blocked layout, which is the faster one for a single row too.
_ROWS_HINT = 64


class OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)
        self._bias = None if linear.bias is None else linear.bias.detach()
        self._multiply: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden, self._packed, self._bias, "none", [], "")


class HalfWeightLinear(nn.Module):
    """This sums fp16 weights in fp32, which halves the memory traffic on CPUs that have no bf16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.detach()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), bias)
        self._multiply: Callable[..., Tensor] = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, hidden: Tensor) -> Tensor:
        return self._multiply(hidden, self._packed)


LINEARS: dict[str, Callable[[nn.Linear], nn.Module]] = {
    "torch": lambda linear: linear,
    "onednn": OneDnnLinear,
    "fbgemm-fp16": HalfWeightLinear,
}


def fits_half(weight: Tensor) -> bool:
    """Say whether fp16 holds these weights as closely as an fp32 sum can tell."""
    weight = weight.detach().float()
    return bool((weight.half().float() - weight).abs().max() <= 1e-6 * weight.abs().max())


def packable(model: Any) -> Iterator[tuple[str, nn.Linear]]:
    for name, module in model.named_modules():
        # PEFT reads its own small matrices' weights, and subclasses do their own arithmetic.
        if type(module) is nn.Linear and "lora_" not in name and not is_hooked(module):
            yield name, module


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def pack_linears(modules: Any, backend: str) -> None:
    for name in [name for name, _ in packable(modules)]:
        modules.set_submodule(name, LINEARS[backend](modules.get_submodule(name)))
