"""Reading one model's stored chunks for a prompt."""

import time
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.matching.spans import ChunkMatch
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import QUICK_FIT, Entry, ModelStore, read_calibration
from prefetch_rag.store.tensor_file import AbsentError, MissError
from prefetch_rag.util.threads import in_background


class ChunkCache:
    def __init__(self, store: Store, model_store: ModelStore, why_unused: str | None) -> None:
        """With `why_unused`, every chunk is a miss for that reason."""
        self.store = store
        self.model_store = model_store
        self.why_unused = why_unused
        # Now, so that no first token waits for these.
        self.model_store.refresh()
        self.quick_fit = None if why_unused else self.read_quick_fit()

    def download(self, chunks: list[ChunkMatch], has_retriever: bool) -> Steps[str | None]:
        """Bring these entries from a remote store. Returns what is wrong with that store."""
        if self.why_unused:
            return None
        store, named = self.model_store, {each.key for each in chunks if each.is_retrieved}
        unnamed = {each.key for each in chunks} - named
        deadline = time.monotonic() + store.timeout_s
        for transfer in store.pull(named) | store.pull(unnamed, with_ids=True):
            yield Wait(transfer, deadline)
            if not transfer.done():
                store.time_out()
        if store.failure or store.is_listed or has_retriever:
            return store.failure
        return "the store is too large to list: only an AsyncPrefetchRetriever's chunks are found"

    def load(self, chunks: list[ChunkMatch], why_not: str | None) -> list[ChunkMatch]:
        """Give each chunk its entry, or the reason that it has none. Returns those that count."""
        kept: list[ChunkMatch] = []
        unended: list[ChunkMatch] = []
        for chunk in chunks:
            unended = [other for other in unended if other.stop > chunk.start]
            around = [other for other in unended if other.covers(chunk.start, chunk.stop)]
            if any(other.entry for other in around):
                continue
            if not chunk.is_retrieved:
                chunk.id = self.store.aliases.id_of(chunk.key)
            is_gone = not self._look_up(chunk, why_not) and not chunk.is_retrieved
            # A chunk inside another matters only where it can stand in for a missed one.
            if chunk.entry or not (around or is_gone):
                kept.append(chunk)
                unended.append(chunk)
        return kept

    def _look_up(self, chunk: ChunkMatch, why_not: str | None) -> bool:
        """False if the store has no file for it."""
        chunk.reason = why_not or self.why_unused
        if chunk.reason:
            return True
        try:
            chunk.entry = self.read(chunk.key)
            chunk.reason = chunk.rewritten.shortfall if chunk.rewritten else None
        except AbsentError as miss:
            is_edited = set(self.store.aliases.keys_of(chunk.id)) - {chunk.key}
            chunk.reason = "its text has changed since it was stored" if is_edited else str(miss)
            return False
        except MissError as miss:
            chunk.reason = str(miss)
        return True

    def preload(self, keys: list[ChunkKey]) -> None:
        if self.why_unused:
            return
        # Half, so that a fetch that waits for this still brings its chunks in time.
        wait(self.model_store.pull(keys), self.model_store.timeout_s / 2)
        for key in keys if self.model_store.hot.capacity else ():
            with suppress(MissError):  # reported by the call that needs the chunk
                self.read(key)

    def start_preload(self, keys: list[ChunkKey]) -> None:
        in_background(partial(self.preload, keys))

    def read(self, key: ChunkKey) -> Entry:
        """Raises `MissError`."""
        entry = self.model_store.read(key)
        if self.quick_fit is None or self.quick_fit.name != entry.calibration:
            self.quick_fit = self.read_quick_fit()
        if self.quick_fit is None or self.quick_fit.name != entry.calibration:
            raise MissError("the calibration that it was built with is missing or damaged")
        return entry

    def read_quick_fit(self) -> QuickFit | None:
        with suppress(MissError):
            return QuickFit(
                read_calibration(self.model_store.path / QUICK_FIT, self.model_store.path.name)
            )
        return None
