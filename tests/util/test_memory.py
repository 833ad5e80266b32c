"""The memory that a process may use."""

import psutil
import pytest

from prefetch_rag.util.memory import total_memory


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "4096\n"}, 4096),
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "512\n"}, 512),
        ("4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": "1024\n"}, 1024),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        (None, {}, None),
    ],
    ids=["a container", "a service", "version 1", "no limit", "no cgroups"],
)
def test_the_lowest_limit_counts(tmp_path, groups, files, limit):
    written = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (written | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert total_memory(tmp_path) == (limit or psutil.virtual_memory().total)
