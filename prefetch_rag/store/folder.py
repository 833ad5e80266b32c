"""The store: one folder that any number of models and processes may share."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.store.aliases import Aliases
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import ModelStore, entry_path
from prefetch_rag.store.quota import DiskQuota
from prefetch_rag.store.segments import forget_segments
from prefetch_rag.util.files import TEMPORARY_PREFIX, cache_dir, list_dir, write_atomically

LAYOUT = "v1"
FORGOT = "last-forget"


class Store:
    def __init__(self, path: str | Path | None, cap_mb: float | None = None) -> None:
        default = cache_dir() / "store"
        self.path = default if path is None else Path(path).expanduser().resolve()
        if self.path.exists() and not self.path.is_dir():
            raise PrefetchRagError(f"the store must be a folder, but {self.path} is a file")
        self.is_default = self.path.resolve() == default.resolve()  # Ray's workers name it
        self.name = str(self.path)
        self.root = self.path / LAYOUT
        self.aliases = Aliases(self.root / "aliases")
        self.all_aliases = self.aliases
        """The aliases of every machine. Asking them may take a while."""
        self.sources = self.all_sources = Aliases(self.root / "sources")
        """The same for the ids of the documents that chunks were cut from."""
        self.last_deletion: bytes | None = None
        self.quota = DiskQuota(self.root / "models", None if cap_mb is None else cap_mb * 2**20)

    def model_store(self, name: str, hot_bytes: float) -> ModelStore:
        return ModelStore(self.root / "models" / name, hot_bytes, self.quota)

    def model_folders(self) -> list[Path]:
        return sorted(list_dir(self.root / "models"))

    def forget(self, ids: Collection[str], keys: Iterable[ChunkKey]) -> int:
        """Delete these texts, and all under these chunk or source ids, for every model.

        Returns how many files that was.
        """
        write_atomically(self.root / FORGOT, b"")
        names = [(id, key) for id in ids for key in self.all_aliases.keys_of(id)]
        parts = (key for id in ids for key in self.all_sources.keys_of(id))
        return self._drop(names, {*keys, *parts, *(key for _, key in names)})

    def follow_deletions(self) -> bytes | None:
        """Apply those of other machines. Returns `last_deletion`, which each of them changes."""
        return None

    def add_name(self, chunk: Chunk) -> None:
        """Record a chunk's ids. That comes before its build, so `forget` reaches every entry."""
        key = ChunkKey.of(chunk.text)
        for source in chunk.sources:
            self.sources.add(source, key)
        self.aliases.add(chunk.id, key)

    def share_name(self, chunk: Chunk) -> None:
        """Let other machines know of those ids."""

    def watch_forgets(self) -> Callable[[], bool]:
        """A check for whether any process has forgotten anything since now."""
        before = self.last_forget()
        return lambda: self.last_forget() != before

    def last_forget(self) -> tuple[int, int] | None:
        with suppress(OSError):
            stat = (self.root / FORGOT).stat()
            return stat.st_ino, stat.st_mtime_ns
        return None

    def release(self, ids: Iterable[str], keep: set[ChunkKey]) -> None:
        """Drop these ids, and delete their versions that are not kept or named by another id."""
        names = [(id, key) for id in ids for key in self.all_aliases.keys_of(id)]
        leaving, keys = {content_hash(id) for id, _ in names}, {key for _, key in names} - keep
        if names:
            self._drop(names, {key for key in keys if self.all_aliases.is_named_only(key, leaving)})

    def _drop(self, names: list[tuple[str, ChunkKey]], keys: set[ChunkKey]) -> int:
        deleted = sum(forget_segments(model_store, keys) for model_store in self.model_folders())
        deleted += self.delete_chunks(keys)
        for id, key in names:  # after the files, so that an interrupted call can be repeated
            self.all_aliases.remove(id, key)
        for key in keys:
            self.all_aliases.remove_all(key)
            self.all_sources.remove_all(key)
        # A build that ended in between still saw its id, and so has kept its file.
        return deleted + self.delete_chunks(keys)

    def delete_chunks(self, keys: set[ChunkKey]) -> int:
        paths = [
            entry_path(model_store, key) for model_store in self.model_folders() for key in keys
        ]
        present = [path for path in paths if path.exists()]
        folders, names = {path.parent for path in paths}, {key.name for key in keys}
        begun = (path for folder in folders for path in folder.glob(f"{TEMPORARY_PREFIX}*"))
        unfinished = (p for p in begun if p.stem.removeprefix(TEMPORARY_PREFIX) in names)
        for path in chain(present, unfinished):
            path.unlink(missing_ok=True)
        return len(present)
