"""A `ModelStore` has one model's entries on disk, an index of their names, and some in memory."""

import json
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from torch import Tensor

from prefetch_rag.store.codecs import CODECS
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.listing import ChunkListing, announce, keys_in
from prefetch_rag.store.quota import DiskQuota, mark_used, stored_files
from prefetch_rag.store.tensor_file import (
    SUFFIX,
    MissError,
    TensorFile,
    as_bytes,
    read_tensor_file,
    write_tensor_file,
)
from prefetch_rag.store.transforms import Transforms
from prefetch_rag.util.files import write_atomically
from prefetch_rag.util.lru import Lru

ABOUT = "model.json"
QUICK_FIT = "drift.safetensors"


@dataclass(frozen=True)
class Entry:
    """An entry is a chunk's stored KV. Nothing may write to its tensors."""

    content: TensorFile

    @cached_property
    def ids(self) -> list[int]:
        return self.content.tensors["ids"].tolist()

    @cached_property
    def ends(self) -> list[int]:
        return self.content.tensors["ends"].tolist()

    @property
    def calibration(self) -> str:
        return self.content.metadata["calibration"]

    @property
    def codec(self) -> str:
        return self.content.metadata["codec"]


def entry_path(model_store: Path, key: ChunkKey) -> Path:
    return model_store / f"chunks/{key.digest[:2]}/{key.name}{SUFFIX}"


def read_calibration(path: Path, model_store: str) -> TensorFile:
    """Read a quick fit, or raise `MissError` if it is absent, damaged or another model's."""
    content = read_tensor_file(path)
    if content.metadata.pop("calibrates", None) != model_store:
        raise MissError("its file is not this model's calibration")
    return content


def write_calibration(path: Path, model_store: str, content: TensorFile) -> None:
    write_tensor_file(
        path, TensorFile(content.tensors, content.metadata | {"calibrates": model_store})
    )


class ModelStore:
    # These three matter only to a remote store.
    failure: str | None = None
    is_listed = True
    timeout_s = 0.0

    def __init__(self, path: Path, hot_bytes: float, quota: DiskQuota) -> None:
        self._quota = quota
        self.prepare: Callable[[Tensor], Tensor] = lambda tensor: tensor
        """This is applied to each tensor of an entry, once, as it comes into memory."""
        self.path = path
        self.transforms = Transforms(path)
        self.hot: Lru[ChunkKey, tuple[object, Entry]] = Lru(hot_bytes)
        self._listing = ChunkListing(path / "chunks", self.hot.discard)
        self._lock = threading.Lock()
        self._reading: WeakValueDictionary[ChunkKey, threading.Lock] = WeakValueDictionary()

    def find(self, text: str) -> set[tuple[int, ChunkKey]]:
        """Return where stored chunks stand in a text, even those that were just written."""
        self.refresh()
        return self._listing.index.find(text)

    def is_empty(self) -> bool:
        """Say whether this machine had no entry when it last looked."""
        return not self._listing.index

    def refresh(self) -> None:
        self._listing.refresh()

    def read(self, key: ChunkKey) -> Entry:
        """Return an entry, or raise `MissError`. Memory serves it until its file changes."""
        path = entry_path(self.path, key)
        # A call waits for a preload of the same chunk instead of reading its file again.
        with self._lock:
            lock = self._reading.setdefault(key, threading.Lock())
        with lock:
            try:
                stat = path.stat()
                version: object = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
                mark_used(path, stat)
            except OSError:
                version = None
            if (hot := self.hot.get(key)) and hot[0] == version:
                return hot[1]
            self.hot.discard(key)
            content = read_tensor_file(path)
            if not self._label(key).items() <= content.metadata.items():
                raise MissError("its file holds another model's or another chunk's KV")
            entry, size = self._unpack(content)
            self.hot.put(key, (version, entry), size)
            return entry

    def _unpack(self, content: TensorFile) -> tuple[Entry, int]:
        """Return an entry and its size in memory, without what it shares with other entries."""
        if not (codec := CODECS.get(name := content.metadata.get("codec", ""))):
            raise MissError(f"its file has the unknown codec {name!r}")
        transform = None
        if codec.needs_transform:
            transform = self.transforms.get(content.metadata.get("transform", ""))
            transform.tensors["basis"] = self.prepare(transform.tensors["basis"])
        tensors = codec.unpack(content.tensors, transform)
        tensors |= {name: content.tensors[name] for name in ("ids", "ends")}
        size = sum(each.nbytes for name, each in tensors.items() if name != "basis")
        tensors = {name: self.prepare(each) for name, each in tensors.items()}
        return Entry(TensorFile(tensors, content.metadata)), size

    def add_transform(self, transform: TensorFile) -> str:
        """Store a transform before any entry is coded with it, and return its name."""
        return self.transforms.add(transform)

    def write(self, text: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        self._keep(*self._serialise(text, tensors, metadata))

    def _serialise(
        self, text: str, tensors: dict[str, Tensor], metadata: dict[str, str]
    ) -> tuple[ChunkKey, bytes]:
        key = ChunkKey.of(text)
        return key, as_bytes(TensorFile(tensors, self._label(key) | metadata | {"text": text}))

    def _keep(self, key: ChunkKey, data: bytes) -> None:
        write_atomically(path := entry_path(self.path, key), data)
        mark_used(path)
        announce(self.path / "chunks")
        self._quota.account(path)

    def holds(self, key: ChunkKey) -> bool:
        """Say whether there is an entry, without reading it."""
        return entry_path(self.path, key).exists()

    def stored_keys(self) -> set[ChunkKey]:
        return keys_in(file.path.name for file in stored_files(self.path, "chunks"))

    def pull(self, keys: Iterable[ChunkKey], with_ids: bool = False) -> set[Future[None]]:
        """Start copying entries from other machines, and return the transfers to wait for."""
        return set()

    def time_out(self) -> None:
        """Note that such a transfer was not done within `timeout_s`."""

    def agree_on_calibration(self) -> None:
        """Settle on one quick fit with other machines. A folder has only the one."""

    def introduce(self, model: str) -> None:
        """Leave the model's name for people. Nothing is ever found by it."""
        if not (self.path / ABOUT).exists():
            write_atomically(self.path / ABOUT, json.dumps({"model": model}).encode())

    def stamp(self) -> str:
        """Return a name that differs for another model or folder, or this folder made anew."""
        about = self.path / ABOUT
        return f"{self.path.resolve()} {about.exists() and about.stat().st_mtime_ns}"

    def _label(self, key: ChunkKey) -> dict[str, str]:
        return {"shelf": self.path.name, "key": key.name}
