"""The listing indexes the names in a model's folder of chunks, which other processes change."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from prefetch_rag.store.keys import ChunkKey, KeyIndex
from prefetch_rag.store.tensor_file import SUFFIX
from prefetch_rag.util.files import names_in

# File systems stamp times coarsely, so a folder that changed this recently may change unseen.
SETTLE_NS = 2_000_000_000
# Files that came without `announce`, as copied ones do, are found after at most this long.
RECHECK_S = 10.0


def keys_in(file_names: Iterable[str]) -> set[ChunkKey]:
    return {key for name in file_names if (key := ChunkKey.parse(name.removesuffix(SUFFIX)))}


def announce(chunks: Path) -> None:
    """Tell every process that something in a folder of chunks has changed."""
    with suppress(OSError):
        os.utime(chunks)


class ChunkListing:
    def __init__(self, chunks: Path, on_gone: Callable[[ChunkKey], None]) -> None:
        self.index = KeyIndex()
        self._chunks = chunks
        self._on_gone = on_gone
        self._stamps: dict[str, int] = {}
        self._names: dict[str, set[str]] = {}
        self._recheck_at = 0.0
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock:
            if self._has_changed("") or time.monotonic() > self._recheck_at:
                self._recheck_at = time.monotonic() + RECHECK_S
                for folder in filter(self._has_changed, {*names_in(self._chunks), *self._names}):
                    self._relist(folder)

    def _has_changed(self, folder: str) -> bool:
        try:
            stamp = os.stat(f"{self._chunks}/{folder}").st_mtime_ns  # noqa: PTH116 - twice as quick
        except OSError:
            stamp = 0
        seen = self._stamps.pop(folder, None)
        if time.time_ns() - stamp > SETTLE_NS:
            self._stamps[folder] = stamp
        return stamp != seen

    def _relist(self, folder: str) -> None:
        before, now = self._names.get(folder, set()), set(names_in(self._chunks / folder))
        for key in keys_in(before - now):
            self.index.discard(key)
            self._on_gone(key)
        for key in keys_in(now - before):
            self.index.add(key)
        self._names[folder] = now
