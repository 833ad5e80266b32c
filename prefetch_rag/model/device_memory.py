"""Hot chunks wait for an accelerator in its own memory, and behind that in pinned memory."""

import logging
import weakref
from functools import cache
from math import inf

import torch
from torch import Tensor

from prefetch_rag.errors import describe
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.util.lru import Lru

logger = logging.getLogger(__name__)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Pin a tensor that will go to CUDA, so that its copy does not hold the calling thread."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    try:
        # Otherwise this thread would open a context on the first GPU.
        with torch.cuda.device(device):
            return tensor.pin_memory()
    except RuntimeError as error:  # WSL and some containers allow little pinned memory
        _warn_once(describe(error))
        return tensor


@cache
def _warn_once(cause: str) -> None:
    logger.warning("copies to the GPU are slower, because memory cannot be pinned: %s", cause)


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. On CUDA this does not wait for the work that is queued there."""
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")


def free_bytes(device: torch.device) -> float:
    """Return what torch could still allocate on a CUDA device. Other devices set no limit."""
    if device.type != "cuda":
        return inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


class DeviceCopies:
    """This caches copies of host tensors on the device, each for as long as its original lives."""

    def __init__(self, device: torch.device, capacity_bytes: float) -> None:
        self._device = device
        self._copies: Lru[int, tuple[weakref.ref[Tensor], Tensor]] = Lru(capacity_bytes)

    def of(self, runs: list[StoredRows]) -> list[StoredRows]:
        """Return the same runs, with their tensors on the device."""
        for key, (original, _) in self._copies.items():
            if original() is None:
                self._copies.discard(key)
        return [
            run._replace(
                stored={
                    name: self._copy(tensor)
                    for name, tensor in run.stored.items()
                    if name not in ("ids", "ends")
                },
                features=uploaded(run.features, self._device),
                shifts=None if run.shifts is None else self._copy(run.shifts),
            )
            for run in runs
        ]

    def clear(self) -> None:
        self._copies.clear()

    def _copy(self, tensor: Tensor) -> Tensor:
        if (kept := self._copies.get(id(tensor))) and kept[0]() is tensor:
            return kept[1]
        if (copy := uploaded(tensor, self._device)) is not tensor:
            self._copies.put(id(tensor), (weakref.ref(tensor), copy), copy.nbytes)
        return copy
