"""These functions find a model's devices and weights, even if accelerate has offloaded them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError


def hooks_of(module: Any) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    return list(getattr(hook, "hooks", [hook] if hook else []))


def devices_of(model: Any) -> list[torch.device]:
    """Return the devices that a model computes on. The first takes its input."""
    devices = []
    for module in model.modules():
        hooked = (getattr(hook, "execution_device", None) for hook in hooks_of(module))
        devices += [torch.device(each) for each in hooked if each is not None]
        devices += [each.device for each in module.parameters(recurse=False)]
    named = (torch.empty(0, device=each).device for each in dict.fromkeys(devices))
    return [each for each in dict.fromkeys(named) if each.type != "meta"]


def device_of(model: Any) -> torch.device:
    return next(iter(devices_of(model)), torch.device("cpu"))


def is_dispatched(model: Any) -> bool:
    return any(map(hooks_of, model.modules()))


def loaded(model: Any, named: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield these named tensors, and read each offloaded one from where it is kept."""
    for name, tensor in named:
        if isinstance(tensor, Tensor):
            yield name, _offloaded(model, name) if tensor.is_meta else tensor


def _offloaded(model: Any, name: str) -> Tensor:
    path = name.split(".")
    for cut in reversed(range(len(path))):
        for hook in hooks_of(model.get_submodule(".".join(path[:cut]))):
            if getattr(hook, "offload", False):
                tensor: Tensor = hook.weights_map[".".join(path[cut:])]
                return tensor
    raise PrefetchRagError(f"the model's weight {name} is on the meta device, and has no values")
