"""The stored chunks of one model: building them, and looking them up for a prompt."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.errors import describe
from prefetch_rag.events import Steps
from prefetch_rag.files import cache_dir, make_private_dir
from prefetch_rag.model.prompt import PromptWriter
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.reuse import calibrate
from prefetch_rag.reuse.drift import Drift
from prefetch_rag.reuse.find import Found
from prefetch_rag.reuse.preamble import Preamble
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import MIN_CHARACTERS, ChunkKey
from prefetch_rag.store.sealed import FORMAT, MissError, read_sealed, write_sealed
from prefetch_rag.store.shelf import Entry

logger = logging.getLogger(__name__)


class Library:
    def __init__(
        self, runtime: Runtime, writer: PromptWriter, store: Store, hot_bytes: float
    ) -> None:
        self._runtime = runtime
        self._writer = writer
        self._aliases = store.aliases
        self._preamble = Preamble(runtime, writer)
        identity = f"{FORMAT} {runtime.fingerprint} {writer.fingerprint} {self._preamble.ids}"
        self.shelf = store.shelf(content_hash(identity), hot_bytes)
        self._drift_path = self.shelf.path / "drift.safetensors"
        self.drift = _read_drift(self._drift_path)  # now, so that no first token waits for it

    def look_up(self, chunk: Found) -> None:
        """Give a chunk its entry, or the reason that it has none."""
        try:
            chunk.entry = self._read(chunk.key)
        except MissError as miss:
            versions = self._aliases.keys_of(chunk.id)
            is_edited = versions and chunk.key not in versions and str(miss) == "not stored"
            chunk.reason = "its text has changed since it was stored" if is_edited else str(miss)

    def preload(self, keys: list[ChunkKey]) -> None:
        if self.shelf.hot.capacity:
            for key in keys:
                with suppress(MissError):  # reported by the call that needs the chunk
                    self._read(key)

    def start_preload(self, keys: list[ChunkKey]) -> None:
        threading.Thread(target=self.preload, args=(keys,), name="prefetch-rag preload").start()

    def _read(self, key: ChunkKey) -> Entry:
        entry = self.shelf.read(key)
        if self.drift is None or self.drift.name != entry.calibration:
            self.drift = _read_drift(self._drift_path)
        if self.drift is None or self.drift.name != entry.calibration:
            raise MissError("the calibration that it was built with is missing or damaged")
        return entry

    def why_unbuildable(self, chunk: Chunk) -> str | None:
        if len(chunk.text) < MIN_CHARACTERS:
            return f"it is shorter than {MIN_CHARACTERS} characters"
        limit = self._preamble.max_chunk_tokens
        if self._writer.is_hopeless(chunk.text) or len(self._ids(chunk)) > limit:
            return f"it is longer than {limit} tokens"
        return None

    def _ids(self, chunk: Chunk) -> list[int]:
        return self._writer.encode_text(chunk.text)[0]

    def build(self, chunk: Chunk, drift: Drift) -> bool:
        """Store a chunk under its id. Says whether its KV had to be computed."""
        key = ChunkKey.of(chunk.text)
        self._aliases.add(chunk.id, key)  # first, so that `forget` reaches every entry
        with suppress(MissError):
            self._read(key)
            return False
        ids, ends = self._writer.encode_text(chunk.text)
        kv = self._runtime.worker.run(self._compute(ids, drift))
        self.shelf.write(chunk.text, ids, ends, kv, drift.name)
        return True

    def _compute(self, ids: list[int], drift: Drift) -> Steps[Tensor]:
        return drift.fold((yield from self._preamble.read_behind(ids)))

    def calibrated(self) -> Drift:
        """The store's drift correction for this model, fitted now if no store has needed it."""
        if drift := _read_drift(self._drift_path):
            return drift
        make_private_dir(self.shelf.path)
        with FileLock(self.shelf.path / ".calibrating", mode=0o600):
            if not (drift := _read_drift(self._drift_path)):
                drift = self._remembered_or_fitted()
                write_sealed(self._drift_path, drift.content)
        return drift

    def _remembered_or_fitted(self) -> Drift:
        name = f"{self.shelf.path.name}-{calibrate.TOPICS}.safetensors"
        path = cache_dir() / f"calibrations-v{calibrate.VERSION}" / name
        if drift := _read_drift(path):
            return drift
        steps = calibrate.calibrate(self._runtime, self._writer, self._preamble)
        drift = self._runtime.worker.run(steps)
        try:
            write_sealed(path, drift.content)
        except OSError as error:
            logger.warning("cannot save %s for other stores: %s", path, describe(error))
        return drift


def _read_drift(path: Path) -> Drift | None:
    with suppress(MissError):
        return Drift(read_sealed(path))
    return None
