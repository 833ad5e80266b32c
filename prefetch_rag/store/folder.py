"""The store: one folder that any number of models and processes may share."""

from collections.abc import Iterable
from pathlib import Path

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.files import cache_dir, list_dir
from prefetch_rag.store.aliases import Aliases
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.shelf import Shelf, entry_path

LAYOUT = "v1"


class Store:
    def __init__(self, path: str | Path | None) -> None:
        if "://" in str(path):
            raise PrefetchRagError(f"the store must be a local folder, not the URL {path}")
        self.path = cache_dir() / "store" if path is None else Path(path).expanduser().resolve()
        if self.path.exists() and not self.path.is_dir():
            raise PrefetchRagError(f"the store must be a folder, but {self.path} is a file")
        self._shelves = self.path / LAYOUT / "models"
        self.aliases = Aliases(self.path / LAYOUT / "aliases")

    def shelf(self, name: str, hot_bytes: float) -> Shelf:
        return Shelf(self._shelves / name, hot_bytes)

    def forget(self, id: str, also: Iterable[ChunkKey] = ()) -> int:
        """Delete every version stored under an id, for every model. Returns how many files."""
        deleted = 0
        for key in {*self.aliases.keys_of(id), *also}:
            for shelf in list_dir(self._shelves):
                if (path := entry_path(shelf, key)).exists():
                    path.unlink(missing_ok=True)
                    deleted += 1
            self.aliases.remove(id, key)  # last, so that an interrupted call can be repeated
        return deleted

    def release(self, id: str) -> None:
        """Drop an id, and delete those of its versions that no other id names."""
        for key in self.aliases.keys_of(id):
            self.aliases.remove(id, key)
            if not self.aliases.is_named(key):
                self.forget(key.digest, [key])
