"""The quota keeps a store under a size by evicting the least recently used files."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prefetch_rag.util.files import list_dir

KINDS = ("chunks", "prefixes")
# A scan leaves this share of the cap free, and is repeated when that much has been written.
SLACK = 0.1


class Stored(NamedTuple):
    used_ns: int
    size: int
    path: Path


def mark_used(path: Path, stat: os.stat_result | None = None) -> None:
    """Record a file's use in its access time, which most mounts hardly update by themselves."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), (stat or path.stat()).st_mtime_ns))


def stored_files(model_store: Path, kind: str) -> list[Stored]:
    files = []
    for path in (path for folder in list_dir(model_store / kind) for path in list_dir(folder)):
        with suppress(OSError):  # another process has just evicted it
            stat = path.stat()
            files.append(Stored(stat.st_atime_ns, stat.st_size, path))
    return files


class DiskQuota:
    def __init__(self, model_folders: Path, cap_bytes: float | None) -> None:
        self.evicted = 0
        self._model_folders = model_folders
        self._cap = cap_bytes
        self._until_scan = 0.0
        self._lock = threading.Lock()

    def account(self, *paths: Path) -> None:
        """Count files that were just written, and evict if that passes the cap."""
        if self._cap is not None:
            with self._lock, suppress(FileNotFoundError):
                self._until_scan -= sum(path.stat().st_size for path in paths)
                if self._until_scan < 0:
                    room = self._cap - self.shrink(self._cap, to=self._cap * (1 - SLACK))
                    self._until_scan = min(room, self._cap * SLACK)

    def shrink(self, limit: float, to: float) -> int:
        """Evict down to `to` bytes if there are more than `limit`, and return how many are left."""
        model_folders = list_dir(self._model_folders)
        files = [
            file
            for model_store in model_folders
            for kind in KINDS
            for file in stored_files(model_store, kind)
        ]
        size = sum(file.size for file in files)
        for file in sorted(files)[:-1] if size > limit else []:
            if size <= to:
                break
            size -= self._evict(file)
        # The newest goes only if it alone is too large.
        return size - self._evict(max(files)) if size > limit else size

    def _evict(self, file: Stored) -> int:
        file.path.unlink(missing_ok=True)
        self.evicted += 1
        return file.size
