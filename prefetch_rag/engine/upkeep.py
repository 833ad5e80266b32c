"""`Upkeep` fills, lists and empties the store of one engine."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.building.background import BackgroundBuilder
from prefetch_rag.reuse.building.builder import ChunkBuilder
from prefetch_rag.reuse.building.estimate import Estimate, estimate
from prefetch_rag.reuse.building.prebuild import not_stored, prebuild
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.prefixes.cache import PrefixCache
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.origins import Origin
from prefetch_rag.store.pruning import Listing, Pruned, Pruning
from prefetch_rag.util.scratch import delete_stopped_training

logger = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self,
        model: LoadedModel,
        chunks: ChunkCache,
        prefixes: PrefixCache,
        builder: ChunkBuilder | None,
        background: BackgroundBuilder | None,
    ) -> None:
        """Take an engine's parts. A model whose KV cannot be moved has no `builder`."""
        self._model = model
        self._store = chunks.store
        self._model_store = chunks.model_store
        self._prefixes = prefixes
        self._builder = builder
        self._background = background
        self.store_name = chunks.store.name
        self.store_path = chunks.store.path
        self.model_folder = chunks.model_store.path
        """This folder holds the model's entries. Its name identifies all that they depend on."""

    def prebuild(
        self,
        chunks: Iterable[Chunk],
        total: int | None = None,
        since_ns: int | None = None,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> BuildReport:
        """Store chunks, but none that any process deletes after `since_ns`, by default now."""
        since_ns = since_ns or time.time_ns()
        self._model.check_weights()
        if not self._builder:
            reason = str(self._model.runtime.why_not_relocatable())
            logger.warning("nothing was stored: %s", reason)
            return BuildReport(skipped={chunk.id: reason for chunk in chunks})
        with self._store_errors("build"):
            return prebuild(self._builder, chunks, total, since_ns, is_cancelled)

    def claim(self, origin: Origin, keys: Iterable[ChunkKey], at_ns: int) -> None:
        """Note where texts came from, so that pruning another source spares them."""
        with suppress(OSError):  # a read-only store may already hold them all
            self._store.claim(origin, keys, at_ns)

    def estimate(self, chunks: list[Chunk]) -> Estimate:
        return estimate(self._builder, chunks) if self._builder else Estimate(0, 0)

    def needs_quick_fit(self) -> bool:
        """Say whether the store lacks the quick fit, as it does before the first `prebuild`."""
        return bool(self._builder and not self._builder.has_calibration())

    def is_building(self) -> bool:
        """Say whether missed chunks are being stored in the background."""
        return bool(self._background and self._background.is_busy())

    def wait_for_builds(self) -> None:
        if self._background:
            self._background.wait()

    def stored_keys(self) -> set[ChunkKey]:
        """Return the texts that this model has an entry for, or is about to."""
        coming = self._background.unfinished() if self._background else []
        with self._store_errors("list"):
            stored = self._model_store.stored_keys()
        return stored | {ChunkKey.of(each.text) for each in coming}

    def not_stored(self, chunks: list[Chunk]) -> list[Chunk]:
        """Return the chunks that lack an entry. This is quick, and does not notice damage."""
        return not_stored(self._builder, chunks) if self._builder else chunks

    def is_named(self, key: ChunkKey) -> bool:
        """Say whether the store has an id for a text."""
        with self._store_errors("list"):
            return bool(self._store.all_aliases.id_hashes(key.digest))

    def longest_part(self, source: str) -> int:
        """Return the length in characters of the longest chunk under a document's id."""
        with self._store_errors("list"):
            return max((it.length for it in self._store.all_sources.keys_of(source)), default=0)

    def store_version(self) -> str:
        """Return a name that differs for another model or folder, and after any deletion."""
        return f"{self._model_store.stamp()} {self._store.deletions.mark()}"

    def was_forgotten(self, chunk: Chunk) -> bool:
        """Say whether a chunk's text, id or document has ever been deleted."""
        with self._store_errors("list"):
            return self._store.is_forgotten(chunk, 0)

    def forget(self, ids: set[str], keys: set[ChunkKey]) -> int:
        """Delete these texts, and all that is stored under these ids of chunks or documents."""
        with self._deleting():
            delete_stopped_training()
            return self._store.forget(ids, keys)

    def release(self, ids: Iterable[str], keep: Iterable[Chunk]) -> None:
        """Drop these ids, and their entries that no other id and no chunk in `keep` needs."""
        with self._deleting():
            self._store.release(ids, {ChunkKey.of(chunk.text) for chunk in keep})

    def begin_pruning(self, origin: Origin, others: Collection[Origin]) -> Pruning:
        with self._store_errors("list"):
            return Pruning(self._store, self.stored_keys(), origin, others)

    def finish_pruning(self, pruning: Pruning, listed: Listing) -> Pruned:
        with self._deleting():
            return pruning.finish(listed)

    def unload_chunks(self) -> None:
        """Drop the entries in memory, so that they are next read from their files."""
        self._model_store.hot.clear()

    @contextmanager
    def _deleting(self) -> Iterator[None]:
        mark = self._store.deletions.mark()
        try:
            with self._store_errors("delete from"):
                yield
        finally:
            if self._store.deletions.mark() != mark:
                self.unload_chunks()
                self._prefixes.clear()

    @contextmanager
    def _store_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PrefetchRagError(f"cannot {verb} {self.store_name}: {describe(error)}") from error
