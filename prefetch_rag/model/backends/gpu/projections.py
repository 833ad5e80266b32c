"""The GPU back end calls a layer's own linear modules, which may be quantised or carry adapters."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class Projections:
    """This groups linear modules that read the same input. Calling it returns each one's output."""

    def __init__(self, parts: list[tuple[Any, int]], borrowed: Container[int]) -> None:
        """Take each part as a module and the size of one output. A fused module has several.

        Weights whose addresses are not `borrowed` from the user are joined into one product.
        """
        sizes: dict[Any, list[int]] = {}
        for module, size in parts:
            sizes.setdefault(module, []).append(size)
        self._products: list[tuple[Callable[[Tensor], Tensor], list[int]]] = list(sizes.items())
        is_ours = all(
            type(it) is nn.Linear and it.weight.data_ptr() not in borrowed for it in sizes
        )
        if is_ours and len(sizes) > 1 and len({it.bias is None for it in sizes}) == 1:
            self._products = [(_joined(list(sizes)), [size for _, size in parts])]

    def __call__(self, hidden: Tensor) -> list[Tensor]:
        # The kernels take these sizes on trust, and `split` raises unless they are right.
        return [
            output
            for multiply, sizes in self._products
            for output in multiply(hidden).contiguous().split(sizes, 1)
        ]


def _joined(modules: list[nn.Linear]) -> Callable[[Tensor], Tensor]:
    """Join the weights, and leave each module a view of them, so that they are held once."""
    weight = torch.cat([each.weight.detach() for each in modules])
    for module, own in zip(modules, weight.split([len(it.weight) for it in modules]), strict=True):
        module.weight = nn.Parameter(own, requires_grad=False)
    has_bias = modules[0].bias is not None
    bias = torch.cat([each.bias.detach() for each in modules]) if has_bias else None
    return partial(linear, weight=weight, bias=bias)
