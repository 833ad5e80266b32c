"""We work on our own copy of a model's modules, which shares the weights where it can."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.placement import device_of, hooks_of, is_dispatched


def is_fixed(model: Any) -> bool:
    """Say whether the weights are quantised or offloaded, and so keep their device and dtype."""
    return bool(getattr(model, "is_quantized", False)) or is_dispatched(model)


def copy_modules(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    modules = without_peft_wrapper(_copy(model, device, dtype).eval())
    return modules if device == device_of(model) else modules.to(device)


def state_of(model: Any) -> dict[str, Any]:
    """Return a model's state dict. A quantised one is copied first, as asking may repack it."""
    if getattr(model, "is_quantized", False):
        model = _copy(model, device_of(model), model.dtype)
    return dict(model.state_dict())


def _copy(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    move, cast = device != device_of(model), dtype != model.dtype
    if (move or cast) and is_fixed(model):
        raise PrefetchRagError(
            f"this model is quantised or dispatched, and runs only as it was loaded: on "
            f"{device_of(model)} in {model.dtype}. Leave device and dtype unset"
        )
    shared: dict[int, Any] = {id(each): each for each in _shareable(model)}
    twins = []
    for weight in model.parameters():
        if move or (cast and weight.is_floating_point()):
            converted = weight.detach().to(device, dtype if weight.is_floating_point() else None)
            shared[id(weight)] = nn.Parameter(converted, False)
        elif nn.Parameter in type(weight).__mro__[1:]:
            # bitsandbytes keeps its state on the parameter, and moves it off in the first pass.
            shared[id(weight)] = Tensor._make_subclass(type(weight), weight.data, False)
            twins.append(weight)
    modules = copy.deepcopy(model, shared)
    for weight in twins:
        vars(shared[id(weight)]).update(copy.deepcopy(vars(weight), shared))
    return modules


def without_peft_wrapper(model: Any) -> Any:
    """Return the base model of a PEFT model, whose modules hold the adapters, or else the model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _shareable(model: Any) -> Iterator[object]:
    """Yield every tensor of a model, including those in quantisers' buffers and own objects."""
    for module in model.modules():
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        yield from tensors
        yield from (getattr(hook, "weights_map", None) for hook in hooks_of(module))
        for holder in (module, *tensors):
            for value in vars(holder).values():
                inner = vars(value).values() if hasattr(value, "__dict__") else ()
                yield from (each for each in (value, *inner) if isinstance(each, Tensor))
