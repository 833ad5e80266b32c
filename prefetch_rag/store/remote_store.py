"""A store that machines share through a URL. A local store is the cache in front of it."""

import json
import uuid
from pathlib import Path

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.config import Settings
from prefetch_rag.store.aliases import Aliases
from prefetch_rag.store.folder import FORGOT, Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import ModelStore, entry_path
from prefetch_rag.store.quota import stored_files
from prefetch_rag.store.remote_model_store import RemoteModelStore
from prefetch_rag.store.transfers import Transfers
from prefetch_rag.util.files import cache_dir, write_atomically
from prefetch_rag.util.urls import is_url

CACHE_CAP_MB = 20_480
_SEEN = "seen-forget"


def open_store(settings: Settings) -> Store:
    if is_url(settings.store):
        return RemoteStore(str(settings.store), settings.disk_cap_mb, settings.prefetch.timeout_s)
    return Store(settings.store, settings.disk_cap_mb)


def cache_of(url: str) -> Path:
    return cache_dir() / "remote" / content_hash(url.rstrip("/"))


class RemoteAliases(Aliases):
    def __init__(self, root: Path, remote: Transfers) -> None:
        super().__init__(root)
        self._remote = remote

    def add(self, id: str, key: ChunkKey) -> None:
        for path in self._records(content_hash(id), key):
            self._remote.put(path, json.dumps({"id": id}).encode())

    def _remove(self, id_hash: str, key: ChunkKey) -> None:
        for path in reversed(self._records(id_hash, key)):
            self._remote.delete(path)
        super()._remove(id_hash, key)

    def has(self, id: str, key: ChunkKey) -> bool:
        # The record that is written last and deleted first.
        return self._remote.has(self._records(content_hash(id), key)[-1])

    def copy_ids(self, key: ChunkKey) -> None:
        """Into the cache, where a report looks for the id of a chunk that no retriever named."""
        folder = self._root / "by-text" / key.digest
        paths = [folder / name for name in self._remote.names(folder) if name.isalnum()]
        for path, data in zip(paths, self._remote.get(paths), strict=True):
            write_atomically(path, data or b"")

    def _names(self, folder: Path) -> set[str]:
        return super()._names(folder) | self._remote.names(folder)


class RemoteStore(Store):
    all_aliases: RemoteAliases

    def __init__(self, url: str, cap_mb: float | None, timeout_s: float) -> None:
        super().__init__(cache_of(url), cap_mb or CACHE_CAP_MB)
        self.remote = Transfers(url, self.path)
        self.name = self.remote.name
        self.all_aliases = RemoteAliases(self.root / "aliases", self.remote)
        self.all_sources = RemoteAliases(self.root / "sources", self.remote)
        self._timeout_s = timeout_s
        self._opened: dict[str, RemoteModelStore] = {}

    def model_store(self, name: str, hot_bytes: float) -> ModelStore:
        if name not in self._opened:
            path = self.root / "models" / name
            hooks = self.all_aliases.copy_ids, self.follow_deletions
            self._opened[name] = RemoteModelStore(
                path, hot_bytes, self.quota, self.remote, self._timeout_s, *hooks
            )
        return self._opened[name]

    def share_name(self, chunk: Chunk) -> None:
        if self.aliases.has(chunk.id, key := ChunkKey.of(chunk.text)):  # else it has been forgotten
            for source in chunk.sources:
                self.all_sources.add(source, key)
            self.all_aliases.add(chunk.id, key)

    def delete_chunks(self, keys: set[ChunkKey]) -> int:
        super().delete_chunks(keys)
        for model_store in self._opened.values():
            model_store.unlist(keys)
        models = self.root / "models"
        paths = (entry_path(models / it, key) for it in self.remote.names(models) for key in keys)
        deleted = sum(map(self.remote.delete, paths))
        if keys:
            self.remote.put(self.root / FORGOT, uuid.uuid4().hex.encode())
        return deleted

    def follow_deletions(self) -> bytes | None:
        (mark,), seen = self.remote.get([self.root / FORGOT]), self.root / _SEEN
        if mark and not (seen.exists() and seen.read_bytes() == mark):
            write_atomically(self.root / FORGOT, b"")
            for model_store in self.model_folders():
                copies = stored_files(model_store, "chunks")
                gone = [each for each in copies if not self.remote.has(each.path)]
                # Saved prompts never leave a machine, and any may hold what was forgotten.
                for file in gone + stored_files(model_store, "prefixes"):
                    file.path.unlink(missing_ok=True)
            write_atomically(seen, mark)
        self.last_deletion = mark
        return mark
