"""On CUDA, stored KV is loaded on a stream of its own, and each layer waits only for its part."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class CopyStream:
    """Of one working cache. On any other device, it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ends: dict[int, Any] = {}

    @contextmanager
    def aside(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def mark_queued(self, layers: Iterable[int]) -> None:
        if self._stream is not None:
            self._ends.update(dict.fromkeys(layers, self._stream.record_event()))

    def wait_for(self, layer: int) -> None:
        if (end := self._ends.pop(layer, None)) is not None:
            torch.cuda.current_stream(self._device).wait_event(end)

    def wait_for_all(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._ends.clear()


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to CUDA does not hold the calling thread."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    with torch.cuda.device(device):  # or this thread would open a context on the first GPU
        return tensor.pin_memory()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")
