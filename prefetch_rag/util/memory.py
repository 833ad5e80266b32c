"""This module finds out how much memory the process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Each version of cgroups has its own controller name, which is also its folder, and its own file.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def total_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the limit of a container or service if lower."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files(root):
        with suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
            limits.append(int(path.read_bytes()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Yield the files of this process's cgroup, and of each group that holds it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8", "replace").splitlines():
            _, controller, path = line.split(":", 2)
            if name := _LIMIT_FILES.get(controller):
                group = Path(path.lstrip("/"))
                for each in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controller / each / name
