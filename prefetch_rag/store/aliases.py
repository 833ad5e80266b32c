"""Chunks' ids are kept as durable records beside the entries. Paths hold hashes, never an id."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prefetch_rag.chunk import content_hash
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.util.files import TEMPORARY_PREFIX, names_in, write_atomically

WRITE_TRIES = 5


class Alias(NamedTuple):
    """An alias pairs the hash of an id with a text that was stored under that id."""

    id_hash: str
    key: ChunkKey


class Aliases:
    """Each pair of id and text is recorded in both directions, so neither look-up scans."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def add(self, id: str, key: ChunkKey, limit: int | None = None) -> None:
        """Record an id, unless the text already has `limit` ids."""
        if self.has(id, key) or (limit and len(self.id_hashes(key.digest)) >= limit):
            return
        for path in self._records(content_hash(id), key):
            # A removal in another process may take the empty folder away before the write.
            for tries_left in reversed(range(WRITE_TRIES)):
                with suppress(*[FileNotFoundError] if tries_left else []):
                    write_atomically(path, json.dumps({"id": id}).encode())
                    break

    def remove(self, alias: Alias) -> None:
        for path in reversed(self._records(*alias)):
            for file in [path, *path.parent.glob(f"{TEMPORARY_PREFIX}{path.name}*")]:
                file.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()

    def remove_all(self, key: ChunkKey) -> None:
        for id_hash in self.id_hashes(key.digest):
            self.remove(Alias(id_hash, key))

    def keys_of(self, id: str) -> list[ChunkKey]:
        """Return every text that was stored under an id."""
        return self._keys_under(content_hash(id))

    def id_hashes(self, digest: str) -> set[str]:
        """Return the hashes of the ids of the text that has this hash."""
        return set(filter(str.isalnum, self._names(self._root / "by-text" / digest)))

    def everything(self) -> set[Alias]:
        id_hashes = filter(str.isalnum, self._names(self._root / "by-id"))
        return {Alias(it, key) for it in id_hashes for key in self._keys_under(it)}

    def has(self, id: str, key: ChunkKey) -> bool:
        return all(path.exists() for path in self._records(content_hash(id), key))

    def id_of(self, key: ChunkKey) -> str:
        """Return a text's only id, or else its hash: of several, any may be another tenant's."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            # Every chunk of a prompt may be asked for, and strings are twice as quick as paths.
            (name,) = names_in(folder := f"{self._root}/by-text/{key.digest}")
            with open(f"{folder}/{name}", "rb", buffering=0) as record:  # noqa: PTH123
                return str(json.loads(record.read())["id"])
        return key.digest

    def _keys_under(self, id_hash: str) -> list[ChunkKey]:
        names = self._names(self._root / "by-id" / id_hash)
        return [key for name in names if (key := ChunkKey.parse(name))]

    def _names(self, folder: Path) -> set[str]:
        return set(names_in(folder))

    def _records(self, name: str, key: ChunkKey) -> tuple[Path, Path]:
        return self._root / "by-id" / name / key.name, self._root / "by-text" / key.digest / name
