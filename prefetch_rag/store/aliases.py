"""Ids as durable records beside the entries. Paths hold only hashes, never an id."""

import json
from contextlib import suppress
from pathlib import Path

from prefetch_rag.chunk import content_hash
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.util.files import list_dir, write_atomically

WRITE_TRIES = 5


class Aliases:
    """Each pair of id and text is recorded in both directions, so neither look-up scans."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def add(self, id: str, key: ChunkKey) -> None:
        for path in self._records(content_hash(id), key):
            # A removal in another process may take the empty folder away before the write.
            for tries_left in reversed(range(WRITE_TRIES)):
                with suppress(*[FileNotFoundError] if tries_left else []):
                    if not path.exists():
                        write_atomically(path, json.dumps({"id": id}).encode())
                    break

    def remove(self, id: str, key: ChunkKey) -> None:
        self._remove(content_hash(id), key)

    def remove_all(self, key: ChunkKey) -> None:
        for id_hash in filter(str.isalnum, self._names(self._root / "by-text" / key.digest)):
            self._remove(id_hash, key)

    def _remove(self, id_hash: str, key: ChunkKey) -> None:
        for path in reversed(self._records(id_hash, key)):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()

    def keys_of(self, id: str) -> list[ChunkKey]:
        """Every version that was stored under an id."""
        names = self._names(self._root / "by-id" / content_hash(id))
        return [key for name in names if (key := ChunkKey.parse(name))]

    def has(self, id: str, key: ChunkKey) -> bool:
        return all(path.exists() for path in self._records(content_hash(id), key))

    def is_named_only(self, key: ChunkKey, id_hashes: set[str]) -> bool:
        return self._names(self._root / "by-text" / key.digest) <= id_hashes

    def id_of(self, key: ChunkKey) -> str:
        """A text's one id, or else its content hash: of several, any may be another tenant's."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            (record,) = list_dir(self._root / "by-text" / key.digest)
            return str(json.loads(record.read_bytes())["id"])
        return key.digest

    def _names(self, folder: Path) -> set[str]:
        return {record.name for record in list_dir(folder)}

    def _records(self, name: str, key: ChunkKey) -> tuple[Path, Path]:
        return self._root / "by-id" / name / key.name, self._root / "by-text" / key.digest / name
