"""Writing files that are whole or absent, and readable by their owner only."""

import os
import tempfile
from pathlib import Path

import platformdirs

TEMPORARY_PREFIX = ".writing-"


def cache_dir() -> Path:
    return Path(os.environ.get("PREFETCH_RAG_CACHE") or platformdirs.user_cache_dir("prefetch-rag"))


def make_private_dir(path: Path) -> None:
    # mkdir(parents=True) would give the parents the default mode.
    if not path.parent.exists():
        make_private_dir(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    make_private_dir(path.parent)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=TEMPORARY_PREFIX)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def list_dir(path: Path) -> list[Path]:
    """The finished files and folders in a folder; none if it cannot be listed."""
    try:
        return [child for child in path.iterdir() if not child.name.startswith(".")]
    except OSError:
        return []
