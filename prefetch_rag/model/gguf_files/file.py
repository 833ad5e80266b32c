"""This module reads a GGUF file's metadata and tensors, and says what is wrong with a bad one."""

import hashlib
import os
import re
import struct
import weakref
from pathlib import Path
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from transformers.integrations.gguf.reader import read_gguf_metadata

from prefetch_rag.errors import PrefetchRagError, describe

Type = gguf.GGMLQuantizationType
Bytes = NDArray[np.uint8]

MAGIC = b"GGUF"
_OLLAMA_BLOB = re.compile("sha256[-:]([0-9a-f]{64})")
_PARSING_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, struct.error)


class TensorInfo(NamedTuple):
    type: Type
    shape: tuple[int, ...]
    """The sizes stand in torch's order."""
    offset: int
    row_bytes: int


class _TableReader(gguf.GGUFReader):
    """This reader skips the arrays in a file's metadata.

    Its base makes objects for each of a vocabulary's entries, which takes many seconds and hundreds
    of megabytes.
    """

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]


class GgufFile:
    """This reads a GGUF file. It maps no tensor, so that only the kernels' copy takes memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
            if self._file.read(len(MAGIC)) != MAGIC:
                raise self.error("it does not begin as a GGUF file does")
            self.metadata: dict[str, Any] = read_gguf_metadata(str(path))[0]
            table = _TableReader(path).tensors
            self.tensors = {each.name: _info_of(each) for each in table}
        except OSError as error:
            raise self.error(describe(error)) from error
        except _PARSING_ERRORS as error:
            raise self.damaged(f"it is cut short, or its header is wrong: {error}") from error
        self.architecture = str(self.metadata["general.architecture"])
        if self.metadata.get("split.count", 1) > 1:
            raise self.error("it is one part of several. Join them with `llama-gguf-split --merge`")

    def __deepcopy__(self, _: object) -> Self:
        return self

    def error(self, cause: str) -> PrefetchRagError:
        return PrefetchRagError(f"cannot load {str(self.path)!r}: {cause}")

    def damaged(self, cause: str) -> PrefetchRagError:
        return self.error(f"the GGUF file is damaged ({cause}). Download it again")

    def setting(self, key: str, default: Any = None) -> Any:
        """Return a value from the architecture's part of the metadata."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def blocks(self, name: str, start: int = 0, stop: int | None = None) -> Bytes:
        """Return some rows of a tensor as the file holds them, as `[rows, bytes]`."""
        info = self.tensors[name]
        rows = int(np.prod(info.shape[:-1]))
        blocks = np.empty((min(stop or rows, rows) - start, info.row_bytes), np.uint8)
        if self._read(blocks, info.offset + start * info.row_bytes) < blocks.nbytes:
            raise self.damaged(f"it ends within {name}")
        return blocks

    def values(self, name: str, blocks: Bytes | None = None) -> Tensor:
        """Return the fp32 values of a tensor, or of these rows of it."""
        info = self.tensors[name]
        try:
            with np.errstate(all="ignore"):
                values = gguf.dequantize(self.blocks(name) if blocks is None else blocks, info.type)
        except NotImplementedError as error:
            raise self.error(f"the gguf library cannot read the type {info.type.name}") from error
        if not np.isfinite(values).all():
            raise self.damaged(f"{name} holds values that are not numbers")
        return torch.from_numpy(values.reshape(info.shape) if blocks is None else values)

    def digest(self) -> str:
        """Hash the whole file. Ollama names a blob by its SHA-256, so that is checked too."""
        named = _OLLAMA_BLOB.fullmatch(self.path.name)
        ours, theirs, piece, at = xxhash.xxh3_128(), hashlib.sha256(), np.empty(1 << 22, "u1"), 0
        while count := self._read(piece, at):
            at += count
            for each in (ours, theirs) if named else (ours,):
                each.update(piece[:count].data)
        if named and named[1] != theirs.hexdigest():
            raise self.damaged("its checksum is not the one in its name")
        return ours.hexdigest()

    def _read(self, into: Bytes, at: int) -> int:
        if hasattr(os, "preadv"):  # a forked child shares the file's position
            return os.preadv(self._file.fileno(), [into.data], at)
        self._file.seek(at)
        return self._file.readinto(into.data)


def _info_of(tensor: gguf.ReaderTensor) -> TensorInfo:
    shape = tuple(map(int, reversed(tensor.shape)))
    row_bytes = gguf.quant_shape_to_byte_shape(shape, tensor.tensor_type)[-1]
    return TensorInfo(tensor.tensor_type, shape, tensor.data_offset, row_bytes)
