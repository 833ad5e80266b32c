"""Tensors are kept in safetensors files with a format version and a checksum over all of it."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.util.files import write_atomically

FORMAT = "prefetch-rag/1"
SUFFIX = ".safetensors"
_MAX_HEADER_BYTES = 100_000_000  # safetensors has the same limit.


class MissError(PrefetchRagError):
    """A stored file cannot be used. The message is the reason that goes into the report."""


class AbsentError(MissError):
    """There is no such file."""


class LaterFormatError(MissError):
    """The file may be sound, but only another version of this package can tell."""


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def checksum(content: TensorFile) -> str:
    digest = xxhash.xxh3_128(json.dumps(content.metadata, sort_keys=True).encode())
    for name, tensor in sorted(content.tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensor_file(path: Path, content: TensorFile) -> None:
    write_atomically(path, as_bytes(content))


def as_bytes(content: TensorFile) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in content.tensors.items()}
    seal = {"format": FORMAT, "checksum": checksum(TensorFile(tensors, content.metadata))}
    return safetensors.torch.save(tensors, content.metadata | seal)


def read_tensor_file(path: Path) -> TensorFile:
    try:
        # The file is read and not mapped, because a mapped file that someone truncates kills the
        # process.
        return from_bytes(path.read_bytes())
    except FileNotFoundError:
        raise AbsentError("not stored") from None
    except OSError as error:
        raise MissError(f"its file cannot be read ({describe(error)})") from error


def from_bytes(data: bytes) -> TensorFile:
    try:
        tensors = safetensors.torch.load(data)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise MissError("its file is damaged") from error
    metadata = (
        json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    )
    if (found := metadata.pop("format", None)) != FORMAT:
        kind = LaterFormatError if str(found).startswith("prefetch-rag/") else MissError
        raise kind(f"its file has the format {found!r}, not {FORMAT!r}")
    if metadata.pop("checksum", None) != checksum(TensorFile(tensors, metadata)):
        raise MissError("its file is damaged")
    return TensorFile(tensors, metadata)


def read_metadata(path: Path) -> dict[str, str]:
    """Read a file's metadata alone, without verifying its checksum."""
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            return dict(json.loads(file.read(length))["__metadata__"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise MissError("its file is damaged") from error
