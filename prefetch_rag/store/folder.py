"""The store is one folder that any number of models and processes may share."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.store.aliases import Alias, Aliases
from prefetch_rag.store.deletions import PRUNE, Deletions, Tombstones, tombstones_for
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.listing import announce
from prefetch_rag.store.model_store import ModelStore, entry_path
from prefetch_rag.store.origins import LIST, ORIGINS, Origin, Origins
from prefetch_rag.store.quota import DiskQuota
from prefetch_rag.store.records import Records
from prefetch_rag.store.segments import forget_segments
from prefetch_rag.util.files import TEMPORARY_PREFIX, cache_dir, list_dir

logger = logging.getLogger(__name__)

LAYOUT = "v1"
# Calls record at most this many ids for one text, as some retrievers make up new ones every time.
MAX_IDS_FROM_CALLS = 8


class Store:
    def __init__(self, path: str | Path | None, cap_mb: float | None = None) -> None:
        default = cache_dir() / "store"
        self.path = default if path is None else Path(path).expanduser().resolve()
        if self.path.exists() and not self.path.is_dir():
            raise PrefetchRagError(f"the store must be a folder, but {self.path} is a file")
        # Ray's workers are given even the default store by its path.
        self.is_default = self.path.resolve() == default.resolve()
        self.name = str(self.path)
        self.root = self.path / LAYOUT
        self.aliases = Aliases(self.root / "aliases")
        self.all_aliases = self.aliases
        """These are the aliases of every machine. Asking them may take a while."""
        self.sources = self.all_sources = Aliases(self.root / "sources")
        """These hold the ids of the documents that chunks were cut from, in the same way."""
        self.deletions = Deletions(self.root)
        self.origins = Origins(Records(self.root / ORIGINS), self.deletions)
        self.quota = DiskQuota(self.root / "models", None if cap_mb is None else cap_mb * 2**20)

    def model_store(self, name: str, hot_bytes: float) -> ModelStore:
        return ModelStore(self.root / "models" / name, hot_bytes, self.quota)

    def model_folders(self) -> list[Path]:
        return sorted(list_dir(self.root / "models"))

    def has_entry(self, key: ChunkKey) -> bool:
        """Say whether any model has an entry for a text."""
        return any(entry_path(folder, key).exists() for folder in self.model_folders())

    def claim(self, origin: Origin, keys: Iterable[ChunkKey], at_ns: int) -> str | None:
        """Note where texts came from, and return the record's name.

        In a store that the user has named, a list counts as part of every source, and needs none.
        """
        return self.origins.add(origin, keys, at_ns) if self.is_default or origin != LIST else None

    def is_forgotten(self, chunk: Chunk, since_ns: int) -> bool:
        """Say whether a chunk's text, id or document was deleted after a time."""
        return self.deletions.time_of(chunk) > since_ns

    def add_name(self, chunk: Chunk, since_ns: int, limit: int | None = None) -> bool:
        """Record a chunk's ids, unless it was deleted after `since_ns`, and say whether it was not.

        This comes before the chunk's build, so that `forget` reaches every entry.
        """
        if self.is_forgotten(chunk, since_ns):
            return False
        key = ChunkKey.of(chunk.text)
        for source in chunk.sources:
            self.sources.add(source, key, limit)
        self.aliases.add(chunk.id, key, limit)
        if is_overtaken := self.is_forgotten(chunk, since_ns):
            self.erase({key})
        return not is_overtaken

    def admit(self, chunk: Chunk, retrieved_ns: int) -> int | None:
        """Record the ids of a chunk in a prompt, unless it was deleted since it was retrieved.

        Return the time after which a deletion forbids storing it, or `None` if one already does.
        `retrieved_ns` is 0 for a chunk that only the store knows.
        """
        deleted_ns, key = self.deletions.time_of(chunk), ChunkKey.of(chunk.text)
        last_ns = max(deleted_ns, self.deletions.tombstones().get(PRUNE, 0))
        if not last_ns or retrieved_ns > last_ns:
            is_named = self.add_name(chunk, deleted_ns, MAX_IDS_FROM_CALLS)
        else:  # a later retrieval or `prebuild` may have brought it again
            is_named = bool(self.aliases.id_hashes(key.digest))
        return deleted_ns if is_named else None

    def share_name(self, chunk: Chunk) -> None:
        """Let other machines know a chunk's ids. A folder has no other machines."""

    def follow_deletions(self) -> None:
        """Apply the deletions of other machines. A folder has no other machines."""

    def forget(self, ids: Collection[str], keys: Iterable[ChunkKey], is_prune: bool = False) -> int:
        """Delete these texts, and all under these chunk or document ids, for every model.

        Return how many entries and prefix segments that was.
        """
        tombstones = tombstones_for(ids, keys := set(keys), is_prune)
        with suppress(OSError):  # a full disk has room again once the files are gone
            self._bury(tombstones)
        for aliases in (self.all_aliases, self.all_sources):
            keys.update(key for id in ids for key in aliases.keys_of(id))
        tombstones |= tombstones_for((), keys)
        deleted = self.erase(keys)
        try:
            self._bury(tombstones)
        except OSError as error:
            logger.warning(
                "other processes may store the deleted chunks again: %s", describe(error)
            )
        # A call or a build that ended in between had not seen every tombstone.
        return deleted + self.erase(keys)

    def release(self, ids: Iterable[str], keep: set[ChunkKey]) -> None:
        """Drop these ids, and delete their texts that are neither kept nor named by another id."""
        aliases = self.all_aliases
        names = [Alias(content_hash(id), key) for id in ids for key in aliases.keys_of(id)]
        leaving, keys = {it.id_hash for it in names}, {it.key for it in names} - keep
        if unnamed := {key for key in keys if aliases.id_hashes(key.digest) <= leaving}:
            self.forget((), unnamed)
        for name in names:
            aliases.remove(name)

    def erase(self, keys: set[ChunkKey]) -> int:
        """Delete the files of these texts, but leave no tombstone."""
        deleted = sum(forget_segments(model_store, keys) for model_store in self.model_folders())
        deleted += self._delete_entries(keys)
        for key in keys:  # The ids go after the files, so that an interrupted call can be repeated.
            self.all_aliases.remove_all(key)
            self.all_sources.remove_all(key)
        return deleted

    def _bury(self, tombstones: Tombstones) -> None:
        self.deletions.add(tombstones)

    def _delete_entries(self, keys: set[ChunkKey]) -> int:
        paths = [
            entry_path(model_store, key) for model_store in self.model_folders() for key in keys
        ]
        present = [path for path in paths if path.exists()]
        folders, names = {path.parent for path in paths}, {key.name for key in keys}
        begun = (path for folder in folders for path in folder.glob(f"{TEMPORARY_PREFIX}*"))
        unfinished = (p for p in begun if p.stem.removeprefix(TEMPORARY_PREFIX) in names)
        for path in chain(present, unfinished):
            path.unlink(missing_ok=True)
        for chunks in {path.parents[1] for path in present}:
            announce(chunks)
        return len(present)
