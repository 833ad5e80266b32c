"""Files that are written here are either whole or absent, and only their owner can read them."""

import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

TEMPORARY_PREFIX = ".writing-"
# What is stored unasked never takes the last of a disk.
KEEP_FREE_BYTES = 2**30


def cache_dir() -> Path:
    return Path(os.environ.get("PREFETCH_RAG_CACHE") or platformdirs.user_cache_dir("prefetch-rag"))


def make_private_dir(path: Path) -> None:
    # mkdir(parents=True) would give the parents the default mode.
    if not path.parent.exists():
        make_private_dir(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    make_private_dir(path.parent)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=TEMPORARY_PREFIX + path.name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def free_disk(path: Path) -> int:
    return shutil.disk_usage(next(it for it in (path, *path.parents) if it.exists())).free


def require_free_disk(path: Path, to_write: int = 0) -> None:
    if free_disk(path) - to_write < KEEP_FREE_BYTES:
        raise OSError(f"less than {KEEP_FREE_BYTES >> 20} MB of the disk would be free")


def names_in(folder: Path | str) -> list[str]:
    """Name the finished files and folders in a folder, or none if it cannot be listed."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except OSError:
        return []


def list_dir(path: Path) -> list[Path]:
    return [path / name for name in names_in(path)]
