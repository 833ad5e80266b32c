"""One model's chunk entries: the files, an index of their names, and the hot ones in memory."""

import json
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from torch import Tensor

from prefetch_rag.config import Codec
from prefetch_rag.files import list_dir, write_atomically
from prefetch_rag.lru import Lru
from prefetch_rag.store.keys import ChunkKey, KeyIndex
from prefetch_rag.store.sealed import SUFFIX, MissError, Sealed, as_bytes, read_sealed, write_sealed
from prefetch_rag.store.space import Space, mark_used

ABOUT = "model.json"
DRIFT = "drift.safetensors"
# File systems stamp times coarsely, so a folder that changed this recently may change unseen.
_SETTLE_NS = 2_000_000_000


@dataclass(frozen=True)
class Entry:
    """A chunk's stored KV. Nothing may write to its tensors."""

    content: Sealed

    @property
    def ids(self) -> list[int]:
        return self.content.tensors["ids"].tolist()

    @property
    def ends(self) -> list[int]:
        return self.content.tensors["ends"].tolist()

    @property
    def calibration(self) -> str:
        return self.content.facts["calibration"]

    @property
    def codec(self) -> str:
        return self.content.facts["codec"]


def entry_path(shelf: Path, key: ChunkKey) -> Path:
    return shelf / "chunks" / key.digest[:2] / (key.name + SUFFIX)


def read_calibration(path: Path, shelf: str) -> Sealed:
    """Raises `MissError`."""
    content = read_sealed(path)
    if content.facts.pop("calibrates", None) != shelf:
        raise MissError("its file is not this model's calibration")
    return content


def write_calibration(path: Path, shelf: str, content: Sealed) -> None:
    write_sealed(path, Sealed(content.tensors, content.facts | {"calibrates": shelf}))


class Shelf:
    def __init__(self, path: Path, hot_bytes: float, space: Space) -> None:
        self._space = space
        self.path = path
        self.hot: Lru[ChunkKey, tuple[object, Entry]] = Lru(hot_bytes)
        self._index = KeyIndex()
        self._listed: dict[Path, tuple[int | None, set[ChunkKey]]] = {}
        self._listing = threading.Lock()
        self._reading = threading.Lock()

    def find(self, text: str) -> set[tuple[int, ChunkKey]]:
        """Where stored chunks stand in a text, those that other processes just wrote included."""
        self.refresh()
        return self._index.find(text)

    def refresh(self) -> None:
        with self._listing:
            for folder in {*list_dir(self.path / "chunks"), *self._listed}:
                self._relist(folder)

    def _relist(self, folder: Path) -> None:
        try:
            changed = folder.stat().st_mtime_ns
        except OSError:
            changed = 0
        seen, before = self._listed.get(folder, (None, set()))
        if changed == seen:
            return
        is_settled = time.time_ns() - changed > _SETTLE_NS
        names = (ChunkKey.parse(path.name.removesuffix(SUFFIX)) for path in list_dir(folder))
        now = {key for key in names if key}
        for key in before - now:
            self._index.discard(key)
        for key in now - before:
            self._index.add(key)
        self._listed[folder] = (changed if is_settled else None, now)

    def read(self, key: ChunkKey) -> Entry:
        """Raises `MissError`. A hot entry is served only while its file is unchanged."""
        path = entry_path(self.path, key)
        with self._reading:  # a request waits for a preload instead of reading the file again
            try:
                stat = path.stat()
                version: object = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
            except OSError:
                version = None
            mark_used(path)
            if (hot := self.hot.get(key)) and hot[0] == version:
                return hot[1]
            self.hot.discard(key)
            content = read_sealed(path)
            if not self._label(key).items() <= content.facts.items():
                raise MissError("its file holds another model's or another chunk's KV")
            if (name := content.facts.get("codec")) not in get_args(Codec):
                raise MissError(f"its file has the unknown codec {name!r}")
            self.hot.put(key, (version, entry := Entry(content)), content.size)
            return entry

    def write(self, text: str, tensors: dict[str, Tensor], facts: dict[str, str]) -> None:
        self._keep(*self._sealed(text, tensors, facts))

    def _sealed(
        self, text: str, tensors: dict[str, Tensor], facts: dict[str, str]
    ) -> tuple[ChunkKey, bytes]:
        key = ChunkKey.of(text)
        return key, as_bytes(Sealed(tensors, self._label(key) | facts | {"text": text}))

    def _keep(self, key: ChunkKey, data: bytes) -> None:
        write_atomically(path := entry_path(self.path, key), data)
        mark_used(path)
        self._space.account(path)

    def holds(self, key: ChunkKey) -> bool:
        """Whether there is an entry, which is not read."""
        return entry_path(self.path, key).exists()

    def agree_on_calibration(self) -> None:
        """With other machines. A folder has only the one."""

    def introduce(self, model: str) -> None:
        """Leave the model's name for people. Nothing is ever found by it."""
        if not (self.path / ABOUT).exists():
            write_atomically(self.path / ABOUT, json.dumps({"model": model}).encode())

    def stamp(self) -> str:
        """Differs for another model, another folder, or this one deleted and made anew."""
        about = self.path / ABOUT
        return f"{self.path.resolve()} {about.exists() and about.stat().st_mtime_ns}"

    def _label(self, key: ChunkKey) -> dict[str, str]:
        return {"shelf": self.path.name, "key": key.name}
