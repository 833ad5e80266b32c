"""Machines share a remote store through a URL. A local store is the cache in front of it."""

import json
import uuid
from contextlib import suppress
from pathlib import Path

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.config import Settings
from prefetch_rag.store.aliases import Alias, Aliases
from prefetch_rag.store.deletions import (
    MARK,
    TOMBSTONES,
    TombstoneLog,
    Tombstones,
    id_name,
    later_than,
    text_name,
)
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.listing import announce
from prefetch_rag.store.model_store import ModelStore, entry_path
from prefetch_rag.store.origins import ORIGINS, Origins
from prefetch_rag.store.quota import stored_files
from prefetch_rag.store.records import RemoteRecords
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

    def add(self, id: str, key: ChunkKey, limit: int | None = None) -> None:
        for path in self._records(content_hash(id), key):
            self._remote.put(path, json.dumps({"id": id}).encode())

    def remove(self, alias: Alias) -> None:
        for path in reversed(self._records(*alias)):
            self._remote.delete(path)
            self._remote.delete_if_empty(path.parent)
        super().remove(alias)

    def has(self, id: str, key: ChunkKey) -> bool:
        # This record is written last and deleted first.
        return self._remote.has(self._records(content_hash(id), key)[-1])

    def copy_ids(self, key: ChunkKey) -> None:
        """Copy a text's ids to the cache, where reports find those that no retriever gave."""
        folder = self._root / "by-text" / key.digest
        paths = [folder / name for name in self._remote.names(folder) if name.isalnum()]
        for path, data in zip(paths, self._remote.get(paths), strict=True):
            for copy in self._records(path.name, key) if data else ():
                write_atomically(copy, data or b"")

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
        self.origins = Origins(RemoteRecords(self.root / ORIGINS, self.remote), self.deletions)
        self._tombstones = TombstoneLog(RemoteRecords(self.root / TOMBSTONES, self.remote))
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

    def has_entry(self, key: ChunkKey) -> bool:
        return any(self.remote.has(entry_path(it, key)) for it in self._remote_model_folders())

    def share_name(self, chunk: Chunk) -> None:
        key = ChunkKey.of(chunk.text)
        for own, shared, ids in (
            (self.sources, self.all_sources, chunk.sources),
            (self.aliases, self.all_aliases, [chunk.id]),
        ):
            for id in ids:
                if own.has(id, key):
                    shared.add(id, key)

    def follow_deletions(self) -> None:
        (mark,), seen = self.remote.get([self.root / MARK]), self.root / _SEEN
        if not mark or (seen.exists() and seen.read_bytes() == mark):
            return
        self._tombstones.refresh()
        with suppress(OSError):  # a full disk must not keep the copies alive
            self.deletions.add(later_than(self.deletions.tombstones(), self._tombstones.times))
        for model_store in self.model_folders():
            copies = stored_files(model_store, "chunks")
            gone = [each for each in copies if not self.remote.has(each.path)]
            # Saved prompts never leave a machine, and any may hold what was forgotten.
            for file in gone + stored_files(model_store, "prefixes"):
                file.path.unlink(missing_ok=True)
            announce(model_store / "chunks")
        self._drop_deleted_names()
        write_atomically(seen, mark)

    def _drop_deleted_names(self) -> None:
        """Delete this machine's ids of the texts that were deleted, and not stored again."""
        times = self._tombstones.times
        named = self.aliases.everything() | self.sources.everything()
        keys = {key for id, key in named if id_name(id) in times or text_name(key) in times}
        for key in keys:
            if not self.has_entry(key):
                self.aliases.remove_all(key)
                self.sources.remove_all(key)

    def _bury(self, tombstones: Tombstones) -> None:
        try:
            super()._bury(tombstones)
        finally:
            self._tombstones.append(tombstones)
            self._move_mark()

    def _delete_entries(self, keys: set[ChunkKey]) -> int:
        super()._delete_entries(keys)
        for model_store in self._opened.values():
            model_store.unlist(keys)
        paths = (entry_path(it, key) for it in self._remote_model_folders() for key in keys)
        if deleted := sum(map(self.remote.delete, paths)):
            with suppress(OSError):  # `forget` tries again, and says so if that fails too
                self._move_mark()
        return deleted

    def _move_mark(self) -> None:
        self.remote.put(self.root / MARK, uuid.uuid4().hex.encode())

    def _remote_model_folders(self) -> list[Path]:
        models = self.root / "models"
        return [models / name for name in self.remote.names(models)]
