"""Small JSON records lie in a folder, where processes add and delete them without any lock."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefetch_rag.store.transfers import Transfers
from prefetch_rag.util.files import names_in, write_atomically

FORMAT = "prefetch-rag/1"


class Records:
    """These records lie in a local folder. Every method may raise `OSError`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> set[str]:
        return set(names_in(self._folder))

    def read(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return the records by name, without those that are gone, damaged or of a later format."""
        names, records = list(names), {}
        for name, data in zip(names, self._get([self._folder / it for it in names]), strict=True):
            with suppress(ValueError, KeyError, TypeError):
                if (record := json.loads(data or b""))["format"] == FORMAT:
                    records[name] = record
        return records

    def write(self, name: str, record: dict[str, Any]) -> None:
        self._put(self._folder / name, json.dumps({"format": FORMAT, **record}).encode())

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def _get(self, paths: list[Path]) -> list[bytes | None]:
        return list(map(_bytes_of, paths))

    def _put(self, path: Path, data: bytes) -> None:
        write_atomically(path, data)


class RemoteRecords(Records):
    """These records lie behind a URL, and have no local copies."""

    def __init__(self, folder: Path, remote: Transfers) -> None:
        super().__init__(folder)
        self._remote = remote

    def names(self) -> set[str]:
        return self._remote.names(self._folder)

    def delete(self, name: str) -> None:
        self._remote.delete(self._folder / name)

    def _get(self, paths: list[Path]) -> list[bytes | None]:
        return self._remote.get(paths) if paths else []

    def _put(self, path: Path, data: bytes) -> None:
        self._remote.put(path, data)


def _bytes_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
