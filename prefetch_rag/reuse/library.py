"""The stored chunks of one model: building them, and looking them up for a prompt."""

from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Codec
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.drift import Drift
from prefetch_rag.reuse.find import ChunkMatch
from prefetch_rag.reuse.preamble import Preamble
from prefetch_rag.reuse.quick_fit import QuickFit
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.codec import encode
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import MIN_CHARACTERS, ChunkKey
from prefetch_rag.store.model_store import (
    DRIFT,
    Entry,
    ModelStore,
    entry_path,
    read_calibration,
    write_calibration,
)
from prefetch_rag.store.remote_model_store import RemoteModelStore
from prefetch_rag.store.tensor_file import AbsentError, MissError
from prefetch_rag.util.files import make_private_dir
from prefetch_rag.util.threads import in_background


class Tokenised(NamedTuple):
    chunk: Chunk
    ids: list[int]
    ends: list[int]


class Library:
    def __init__(
        self,
        runtime: Runtime,
        encoder: PromptEncoder,
        store: Store,
        model_store: ModelStore,
        codec: Codec,
        quick_fit: QuickFit,
    ) -> None:
        self.store = store
        self.model_store = model_store
        self._runtime = runtime
        self._encoder = encoder
        self._codec = codec
        self.quick_fit = quick_fit
        self._preamble = Preamble(runtime, encoder)
        self._drift_path = model_store.path / DRIFT
        self.drift = self._read_drift(self._drift_path)  # now, so that no first token waits for it

    def look_up(self, chunk: ChunkMatch) -> None:
        """Give a chunk its entry, or the reason that it has none."""
        try:
            chunk.entry = self._read(chunk.key)
        except MissError as miss:
            versions = self.store.aliases.keys_of(chunk.id)
            is_edited = set(versions) - {chunk.key} and isinstance(miss, AbsentError)
            chunk.reason = "its text has changed since it was stored" if is_edited else str(miss)

    def preload(self, keys: list[ChunkKey]) -> None:
        if isinstance(self.model_store, RemoteModelStore):
            # Half, so that a fetch that waits for this still brings its chunks in time.
            wait(self.model_store.pull(keys), self.model_store.timeout_s / 2)
        if self.model_store.hot.capacity:
            for key in keys:
                with suppress(MissError):  # reported by the call that needs the chunk
                    self._read(key)

    def start_preload(self, keys: list[ChunkKey]) -> None:
        in_background(partial(self.preload, keys))

    def _read(self, key: ChunkKey) -> Entry:
        entry = self.model_store.read(key)
        if self.drift is None or self.drift.name != entry.calibration:
            self.drift = self._read_drift(self._drift_path)
        if self.drift is None or self.drift.name != entry.calibration:
            raise MissError("the calibration that it was built with is missing or damaged")
        return entry

    def tokenise(self, chunk: Chunk) -> Tokenised | str:
        """A chunk that is ready to build, or the reason that it cannot be."""
        if len(chunk.text) < MIN_CHARACTERS:
            return f"it is shorter than {MIN_CHARACTERS} characters"
        limit = self._preamble.max_chunk_tokens
        if not self._encoder.cannot_fit(chunk.text):
            ids, ends = self._encoder.encode_text(chunk.text)
            if len(ids) <= limit:
                return Tokenised(chunk, ids, ends)
        return f"it is longer than {limit} tokens"

    def name(self, chunk: Chunk) -> None:
        """Record a chunk's id. That comes before its build, so `forget` reaches every entry."""
        self.store.aliases.add(chunk.id, ChunkKey.of(chunk.text))

    def holds(self, chunk: Chunk) -> bool:
        """Whether a chunk is stored under its id. That is quick, and does not notice damage."""
        key = ChunkKey.of(chunk.text)
        return self.store.all_aliases.has(chunk.id, key) and self.model_store.holds(key)

    def share_name(self, chunk: Chunk) -> None:
        self.store.share_name(chunk.id, ChunkKey.of(chunk.text))

    def is_wanted(self, chunk: Chunk) -> bool:
        """Whether a named chunk is neither stored nor forgotten."""
        if self.model_store.holds(key := ChunkKey.of(chunk.text)):
            if not entry_path(
                self.model_store.path, key
            ).exists():  # only another machine has read it
                return False
            with suppress(MissError):
                if self._read(key).codec == self._codec:
                    return False
        return self.store.aliases.has(chunk.id, key)

    def build(self, batch: list[Tokenised], drift: Drift) -> list[int]:
        """Store one named chunk, or several that fit one step. Returns the size of each entry."""
        entries = self._runtime.worker.run(self._compute(batch, drift))
        label, sizes = {"codec": self._codec, "calibration": drift.name}, []
        for (chunk, _, _), tensors in zip(batch, entries, strict=True):
            # `forget` may have run while the chunk waited, or may run during the write.
            if self.store.all_aliases.has(chunk.id, key := ChunkKey.of(chunk.text)):
                self.model_store.write(chunk.text, tensors, label)
                if self.store.all_aliases.has(chunk.id, key):
                    sizes.append(sum(tensor.nbytes for tensor in tensors.values()))
                else:
                    self.store.delete_chunks({key})
        return sizes

    def _compute(self, batch: list[Tokenised], drift: Drift) -> Steps[list[dict[str, Tensor]]]:
        read = yield from self._preamble.prefill_chunks([each.ids for each in batch])
        entries = []
        for kv, (_, ids, ends) in zip(read, batch, strict=True):
            yield None
            entry = encode(drift.fold(kv), self._codec)
            entry["ids"], entry["ends"] = (torch.tensor(x, dtype=torch.int32) for x in (ids, ends))
            entries.append(entry)
        return entries

    def has_calibration(self) -> bool:
        self.model_store.agree_on_calibration()
        return self._read_drift(self._drift_path) is not None

    def calibrated(self) -> Drift:
        """The store's drift correction for this model, fitted now if no store has needed it."""
        self.model_store.agree_on_calibration()
        if not (drift := self._read_drift(self._drift_path)):
            make_private_dir(self.model_store.path)
            with FileLock(self.model_store.path / ".calibrating", mode=0o600):
                if not (drift := self._read_drift(self._drift_path)):
                    drift = self.quick_fit.result()
                    write_calibration(self._drift_path, self.model_store.path.name, drift.content)
                    self.model_store.agree_on_calibration()  # another machine may have been quicker
                    drift = self._read_drift(self._drift_path) or drift
        return drift

    def _read_drift(self, path: Path) -> Drift | None:
        with suppress(MissError):
            return Drift(read_calibration(path, self.model_store.path.name))
        return None
