"""The chunk cache reads one model's stored chunks for a prompt."""

import os
import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from prefetch_rag.model.backends.base import Rates
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.text.splicing import Known
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.matching.matcher import Find
from prefetch_rag.reuse.matching.spans import ChunkMatch
from prefetch_rag.reuse.payoff import NOT_IN_MEMORY, ReadingRate
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import QUICK_FIT, Entry, ModelStore, read_calibration
from prefetch_rag.store.tensor_file import AbsentError, MissError
from prefetch_rag.util.threads import in_background, in_parallel

# Reading, checking and unpacking an entry mostly run without the interpreter's lock.
UNPACKING_THREADS = min(8, os.cpu_count() or 1)


class ChunkCache:
    def __init__(
        self,
        store: Store,
        model_store: ModelStore,
        why_unused: str | None,
        rates: Rates | None = None,
    ) -> None:
        """Open the cache. With `why_unused`, every chunk misses. `rates` are the device's."""
        self._rates = rates
        self._reading_rate: ReadingRate | None = None
        self.store = store
        self.model_store = model_store
        self.why_unused = why_unused
        self._fit_lock = threading.Lock()
        # Both are read now, so that no first token waits for them.
        self.model_store.refresh()
        self.quick_fit = None if why_unused else self.read_quick_fit()

    def known_tokens(self, find: Find, text: str) -> list[Known]:
        """Return the chunks in a text whose entries, and so whose tokens, are in memory."""
        store = self.model_store
        found = ((start, key, store.hot.get(key)) for start, key in find(text))
        return [
            Known(at, at + key.length, hot[1].ids, hot[1].ends) for at, key, hot in found if hot
        ]

    def pass_over_slow(self, chunks: list[ChunkMatch]) -> Steps[None]:
        """Make misses of the chunks that the device computes sooner than their files are read.

        They are read in the background, for later calls.
        """
        store = self.model_store
        if not self._rates or self.why_unused:
            return
        cold = [it for it in chunks if not store.hot.get(it.key) and store.holds(it.key)]
        if not (keys := list(dict.fromkeys(each.key for each in cold))):
            return
        if not (rate := self._reading_rate):
            yield Wait(measured := in_background(partial(self._time_reading, keys[0])))
            rate = self._reading_rate = measured.result()
        if rate and not rate.pays(self._rates, keys, UNPACKING_THREADS):
            self.start_preload(keys)
            for each in cold:
                each.reason = NOT_IN_MEMORY

    def _time_reading(self, key: ChunkKey) -> ReadingRate | None:
        def measure() -> ReadingRate:
            self.read(key)  # this waits for any preload, and reads what all entries share
            self.model_store.hot.discard(key)
            return ReadingRate.of(partial(self.read, key))

        with suppress(MissError):
            return measured_once(ReadingRate, f"{self.model_store.path.name} {cpu_name()}", measure)
        return None

    def download(self, chunks: list[ChunkMatch], has_retriever: bool) -> Steps[str | None]:
        """Bring entries into memory while the model serves other calls.

        It returns what is wrong with a remote store.
        """
        if self.why_unused:
            return None
        chunks = [each for each in chunks if not each.reason]
        store, named = self.model_store, {each.key for each in chunks if each.is_retrieved}
        unnamed = {each.key for each in chunks} - named
        deadline = time.monotonic() + store.timeout_s
        for transfer in store.pull(named) | store.pull(unnamed, with_ids=True):
            yield Wait(transfer, deadline)
            if not transfer.done():
                store.time_out()
        cold = [each.key for each in chunks if not store.hot.get(each.key)]
        reads = in_parallel(self._try_read, cold, UNPACKING_THREADS)
        for each in chunks:
            if read := reads.get(each.key):
                yield Wait(read)
                each.entry = read.result()
        if store.failure or store.is_listed or has_retriever:
            return store.failure
        return "the store is too large to list: only an AsyncPrefetchRetriever's chunks are found"

    def load(self, chunks: list[ChunkMatch], why_not: str | None) -> list[ChunkMatch]:
        """Give each chunk its entry, or the reason that it has none. Return those that count."""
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
        """Fill in a chunk's entry or reason, and say whether the store may have a file for it."""
        chunk.reason = why_not or self.why_unused or chunk.reason
        if chunk.reason:
            chunk.entry = None
            return True
        try:
            chunk.entry = chunk.entry or self.read(chunk.key)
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
        # It waits half as long as a fetch may, so that the fetch still brings its chunks in time.
        wait(self.model_store.pull(keys), self.model_store.timeout_s / 2)
        if self.model_store.hot.capacity:
            wait(in_parallel(self._try_read, keys, UNPACKING_THREADS).values())

    def start_preload(self, keys: list[ChunkKey]) -> None:
        if cold := [key for key in keys if not self.model_store.hot.get(key)]:
            in_background(partial(self.preload, cold))

    def _try_read(self, key: ChunkKey) -> Entry | None:
        with suppress(MissError):  # `load` finds the reason, for the call that needs the chunk
            return self.read(key)
        return None

    def read(self, key: ChunkKey) -> Entry:
        """Return an entry that fits the store's quick fit, or raise `MissError`."""
        entry = self.model_store.read(key)
        with self._fit_lock:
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
