"""The builder computes the KV of chunks, and writes it to the store."""

import logging
import time
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from prefetch_rag.chunk import Chunk
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.building.encoder import EntryEncoder
from prefetch_rag.reuse.calibration.fitter import QuickFitter, ShouldStop, StoppedError
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.preamble import Preamble
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.scheduling.worker import Priority
from prefetch_rag.store.keys import MIN_CHARACTERS, ChunkKey
from prefetch_rag.store.model_store import QUICK_FIT, entry_path, write_calibration
from prefetch_rag.store.tensor_file import MissError, TensorFile
from prefetch_rag.util.files import make_private_dir

logger = logging.getLogger(__name__)

LOCK_POLL_S = 1


class TokenisedChunk(NamedTuple):
    chunk: Chunk
    ids: list[int]
    ends: list[int]


class ChunkBuilder:
    def __init__(
        self, model: LoadedModel, cache: ChunkCache, entries: EntryEncoder, fitter: QuickFitter
    ) -> None:
        self.store = cache.store
        self.model_store = cache.model_store
        self._runtime = model.runtime
        self._encoder = model.encoder
        self._model_name = model.name
        self._cache = cache
        self._entries = entries
        self._fitter = fitter
        self._preamble = Preamble(model.runtime, model.encoder)

    def introduce(self) -> None:
        self.model_store.introduce(self._model_name)

    def tokenise(self, chunk: Chunk) -> TokenisedChunk | str:
        """Return a chunk that is ready to build, or the reason that it cannot be."""
        if len(chunk.text) < MIN_CHARACTERS:
            return f"it is shorter than {MIN_CHARACTERS} characters"
        limit = self._preamble.max_chunk_tokens
        if not self._encoder.cannot_fit(chunk.text):
            ids, ends = self._encoder.encode_text(chunk.text)
            if len(ids) <= limit:
                return TokenisedChunk(chunk, ids, ends)
        return f"it is longer than {limit} tokens"

    def holds(self, chunk: Chunk) -> bool:
        """Say whether a chunk is stored under its id. This does not notice damage."""
        key = ChunkKey.of(chunk.text)
        return self.store.all_aliases.has(chunk.id, key) and self.model_store.holds(key)

    def is_wanted(self, chunk: Chunk) -> bool:
        """Say whether a chunk lacks a sound entry in a codec that this LLM accepts."""
        if self.model_store.holds(key := ChunkKey.of(chunk.text)):
            if not entry_path(self.model_store.path, key).exists():  # it is only at the URL
                return False
            with suppress(MissError):
                if self._entries.accepts(self._cache.read(key).codec):
                    return False
        return True

    def build(
        self,
        batch: list[TokenisedChunk],
        quick_fit: QuickFit,
        since_ns: int,
        priority: Priority = Priority.BUILD,
    ) -> list[int]:
        """Store one named chunk, or several that fit one step, and return each entry's size.

        A chunk that any process has deleted after `since_ns` is left out.
        """
        entries = self._runtime.worker.run(self._compute(batch, quick_fit), priority)
        sizes = {}
        self.store.follow_deletions()
        for (chunk, _, _), (tensors, label) in zip(batch, entries, strict=True):
            if not self.store.is_forgotten(chunk, since_ns):
                with suppress(FileNotFoundError):  # `forget` has deleted the unfinished file
                    self.model_store.write(chunk.text, tensors, label)
                    sizes[chunk] = sum(tensor.nbytes for tensor in tensors.values())
        self.store.follow_deletions()
        # The ids of a chunk, or its entry, may have been written just behind the deletion.
        late = [it for it, _, _ in batch if self.store.is_forgotten(it, since_ns)]
        keys = {it: ChunkKey.of(it.text) for it in late}
        if ours := {
            key for it, key in keys.items() if it in sizes or not self.store.has_entry(key)
        }:
            self.store.erase(ours)
        return [size for chunk, size in sizes.items() if chunk not in late]

    def _compute(self, batch: list[TokenisedChunk], quick_fit: QuickFit) -> Steps[list[TensorFile]]:
        read = yield from self._preamble.prefill_chunks([each.ids for each in batch])

        @torch.inference_mode()
        def encode(kv: Tensor) -> tuple[dict[str, Tensor], dict[str, str]]:
            return self._entries.encode(quick_fit.fold(kv))

        entries = []
        for kv, (_, ids, ends) in zip(read, batch, strict=True):
            yield None
            if self._runtime.device.type == "cuda":  # entropy coding takes as long as many steps
                entry, label = yield from self._runtime.aside(partial(encode, kv), is_long=True)
            else:
                entry, label = encode(kv)
            entry["ids"], entry["ends"] = (torch.tensor(x, dtype=torch.int32) for x in (ids, ends))
            entries.append(TensorFile(entry, label | {"calibration": quick_fit.name}))
        return entries

    def try_out(self, tokenised: TokenisedChunk) -> tuple[int, float]:
        """Return the bytes and the seconds that a chunk takes. Nothing is stored."""
        # This warms the model up.
        self._runtime.worker.run(self._preamble.prefill_chunks([tokenised.ids[:1]]))
        began = time.perf_counter()
        (kv,) = self._runtime.worker.run(self._preamble.prefill_chunks([tokenised.ids]))
        seconds = time.perf_counter() - began
        return self._entries.size_of(kv, self.model_store), seconds

    def is_quick_fit_at_hand(self) -> bool:
        """Say whether a build could begin without a fit. This reads no file."""
        return bool(self._cache.quick_fit or self._fitter.given)

    def has_calibration(self) -> bool:
        self.model_store.agree_on_calibration()
        return self._cache.read_quick_fit() is not None

    def calibrated(self, should_stop: ShouldStop) -> QuickFit:
        """Return the store's quick fit for this model, and fit whatever builds still lack."""
        self.model_store.agree_on_calibration()
        if not (quick_fit := self._cache.read_quick_fit()):
            make_private_dir(self.model_store.path)
            with _turn_to_fit(self.model_store.path, should_stop):
                if not (quick_fit := self._cache.read_quick_fit()):
                    quick_fit = self._fitter.result(should_stop)
                    write_calibration(
                        self.model_store.path / QUICK_FIT,
                        self.model_store.path.name,
                        quick_fit.content,
                    )
                    self.model_store.agree_on_calibration()  # another machine may have been quicker
                    quick_fit = self._cache.read_quick_fit() or quick_fit
        self._entries.prepare(self.model_store, should_stop)
        return quick_fit


def _turn_to_fit(folder: Path, should_stop: ShouldStop) -> AbstractContextManager[object]:
    """Wait until no other build is making this store's quick fit, and keep the others out."""
    lock, has_said = FileLock(folder / ".calibrating", mode=0o600), False
    while True:
        with suppress(Timeout):
            return lock.acquire(LOCK_POLL_S)
        if should_stop():
            raise StoppedError("another build is still making the quick fit")
        if not has_said:
            logger.warning("waiting for another build, which is calibrating this model")
        has_said = True
