"""This module describes a device to the kernels, and says which devices they can serve."""

import os
from importlib.util import find_spec
from typing import NamedTuple

import torch

MIN_CAPABILITY = (8, 0)
# A step is padded to the next of these row counts, each of which has its own graph.
BUCKETS = (1, 2, 4, 8, 16, 32, *range(64, 512, 64), *range(512, 1024, 128), *range(1024, 2049, 256))


class Device(NamedTuple):
    name: str
    processors: int
    shared_bytes: int
    """One block of threads may use this much shared memory."""
    buckets: tuple[int, ...] = BUCKETS
    page_tokens: int = 256
    """A page holds this many positions, which must be whole tiles of attention's keys."""


# The interpreter is slow, so it has one bucket for each way in which attention is tiled, and the
# middle one holds the self-check's text. Its pages are short, so that short prompts cross them.
INTERPRETER = Device("Triton's interpreter", 3, 0, buckets=(4, 24, 160), page_tokens=64)


def is_interpreted() -> bool:
    """Say whether Triton has been told to run its kernels on the CPU, which is for testing."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_unserved(device: torch.device) -> str | None:
    """Say why the kernels cannot run on a CUDA device or in the interpreter, if they cannot."""
    if os.environ.get("PREFETCH_RAG_TRITON") == "0":
        return "PREFETCH_RAG_TRITON=0 switches them off"
    if not find_spec("triton"):
        return "Triton is not installed"
    if device.type != "cuda":
        return None
    if is_interpreted():
        return "TRITON_INTERPRET=1 would run them on the CPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        return "they need an NVIDIA GPU of compute capability 8.0 or later"
    return None


def described(device: torch.device) -> Device:
    if device.type != "cuda":
        return INTERPRETER
    from triton.runtime import driver

    shared_bytes = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    properties = torch.cuda.get_device_properties(device)
    return Device(properties.name, properties.multi_processor_count, shared_bytes)
