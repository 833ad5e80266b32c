"""This module takes the values out of transformers' cache and puts them back, without pickling.

Each kind of layer has attributes of its own, so they are found by walking the cache.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def values_of(cache: Any) -> dict[str, Tensor]:
    """Return a copy of the cache's tensors, counters and flags, by their paths."""
    return {path: torch.as_tensor(owner[key]).clone() for path, owner, key in _places(cache, "")}


def fill(cache: Any, values: Mapping[str, Tensor]) -> bool:
    """Put such values into a cache that the model has used, and say whether they fit it."""
    places = list(_places(cache, ""))
    if values.keys() != {path for path, _, _ in places}:
        return False
    for path, owner, key in places:
        old, new = owner[key], values[path]
        owner[key] = new.to(old.device, copy=True) if isinstance(old, Tensor) else new.item()
    return True


def _places(part: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path of each value, with the list or dict that holds it and its key there."""
    if not isinstance(part, list | dict):
        part = {} if callable(part) else getattr(part, "__dict__", {})
    for key, value in enumerate(part) if isinstance(part, list) else part.items():
        if isinstance(value, Tensor | int):
            yield f"{path}/{key}", part, key
        else:
            yield from _places(value, f"{path}/{key}")
