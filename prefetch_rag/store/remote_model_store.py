"""A model's entries in a remote store have local copies, and its thread reads only those."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from prefetch_rag.store.keys import ChunkKey, KeyIndex
from prefetch_rag.store.listing import keys_in
from prefetch_rag.store.model_store import QUICK_FIT, Entry, ModelStore, entry_path
from prefetch_rag.store.quota import DiskQuota
from prefetch_rag.store.tensor_file import (
    AbsentError,
    LaterFormatError,
    MissError,
    TensorFile,
    from_bytes,
)
from prefetch_rag.store.transfers import Transfers
from prefetch_rag.util.files import write_atomically
from prefetch_rag.util.threads import in_background

# After a failure, calls miss at once for this long, so that each does not wait in its turn.
PAUSE_S = 10.0
SYNC_EVERY_S = 60.0
# A larger store is not listed, and its chunks are found only when a retriever names them.
MAX_LISTED = 1_000_000
# A file's header holds the checksum of all that follows.
_HEADER_BYTES = 4096


class RemoteModelStore(ModelStore):
    def __init__(
        self,
        path: Path,
        hot_bytes: float,
        quota: DiskQuota,
        remote: Transfers,
        timeout_s: float,
        copy_ids: Callable[[ChunkKey], None],
        follow_deletions: Callable[[], object],
    ) -> None:
        super().__init__(path, hot_bytes, quota)
        self.timeout_s = timeout_s
        self._remote = remote
        self._copy_ids = copy_ids
        self._follow_deletions = follow_deletions
        self._names = KeyIndex()
        self._shared_transforms: set[str] = set()
        self._damaged: dict[ChunkKey, str] = {}
        """Damaged copies are deleted, and this keeps the reason for the next reader."""
        self._transfers: dict[ChunkKey, Future[None]] = {}
        self._pulling = threading.Lock()
        self._paused_until = 0.0
        is_synced = threading.Event()
        arguments = weakref.ref(self), is_synced
        threading.Thread(target=_keep_in_sync, args=arguments, daemon=True).start()
        if not is_synced.wait(timeout_s):
            self.failure = f"the store {remote.name} was not listed within {timeout_s:g} s"

    def find(self, text: str) -> set[tuple[int, ChunkKey]]:
        return super().find(text) | self._names.find(text)

    def unlist(self, keys: Iterable[ChunkKey]) -> None:
        for key in keys:
            self._names.discard(key)
            self._damaged.pop(key, None)

    def pull(self, keys: Iterable[ChunkKey], with_ids: bool = False) -> set[Future[None]]:
        if time.monotonic() < self._paused_until:
            return set()
        with self._pulling:
            transfers = {key: each for key, each in self._transfers.items() if not each.done()}
            absent = [key for key in keys if not entry_path(self.path, key).exists()]
            if new := [key for key in absent if key not in transfers]:
                copy = partial(self._attempt, partial(self._copy, new, with_ids))
                transfers |= dict.fromkeys(new, in_background(copy))
            self._transfers = transfers
        return {transfers[key] for key in absent}

    def time_out(self) -> None:
        self._fail(f"the store {self._remote.name} did not answer within {self.timeout_s:g} s")

    def read(self, key: ChunkKey) -> Entry:
        try:
            return super().read(key)
        except AbsentError:
            if reason := self.failure or self._damaged.get(key):
                raise MissError(reason) from None
            raise
        except LaterFormatError:
            raise
        except MissError as miss:
            self._damaged[key] = str(miss)
            entry_path(self.path, key).unlink(missing_ok=True)
            raise

    def write(self, text: str, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        key, data = self._serialise(text, tensors, metadata)
        self._remote.put(entry_path(self.path, key), data)
        self._damaged.pop(key, None)
        self._keep(key, data)

    def holds(self, key: ChunkKey) -> bool:
        return key not in self._damaged and self._remote.has(entry_path(self.path, key))

    def stored_keys(self) -> set[ChunkKey]:
        chunks, names = self.path / "chunks", self._remote.names
        return keys_in(name for it in names(chunks) for name in names(chunks / it, exists=True))

    def agree_on_calibration(self) -> None:
        """Adopt the first quick fit to arrive in the store, as entries are tied to theirs."""
        self._copy_transforms()
        path = self.path / QUICK_FIT
        was_there = self._remote.has(path)
        if not self._adopt_calibration() and _is_sound(own := _bytes_of(path)):
            self._remote.put(path, own, replaces=was_there)
            self._adopt_calibration()

    def add_transform(self, transform: TensorFile) -> str:
        path = self.transforms.path(name := super().add_transform(transform))
        if name not in self._shared_transforms:  # The remote copy may be damaged, so replace it.
            self._remote.put(path, path.read_bytes())
            self._shared_transforms.add(name)
        return name

    def _copy_transforms(self) -> None:
        for name in self._remote.names(self.transforms.folder):
            self._copy_transform(Path(name).stem)

    def _copy_transform(self, name: str) -> None:
        try:
            self.transforms.get(name)
        except MissError:
            if data := self._remote.get([path := self.transforms.path(name)])[0]:
                write_atomically(path, data)

    def _adopt_calibration(self) -> bool:
        path = self.path / QUICK_FIT
        (header,) = self._remote.get([path], _HEADER_BYTES)
        if not header:
            return False
        if (own := _bytes_of(path))[:_HEADER_BYTES] == header and _is_sound(own):
            return True
        if is_sound := _is_sound(theirs := self._remote.get([path])[0] or b""):
            write_atomically(path, theirs)
        return is_sound

    def _copy(self, keys: list[ChunkKey], with_ids: bool) -> None:
        found = self._remote.get([entry_path(self.path, key) for key in keys])
        if any(found) and not (self.path / QUICK_FIT).exists():
            self._adopt_calibration()
        for key, data in zip(keys, found, strict=True):
            if data is None:
                self._names.discard(key)
                continue
            if with_ids:
                self._copy_ids(key)
            with suppress(MissError):  # The call that reads the entry reports damage.
                if name := from_bytes(data).metadata.get("transform"):
                    self._copy_transform(name)
            self._keep(key, data)  # This comes last, since a call may read the entry at once.

    def _sync(self) -> None:
        chunks, names = self.path / "chunks", KeyIndex()
        self._follow_deletions()
        self._adopt_calibration()
        self._copy_transforms()
        folders = sorted(self._remote.names(chunks))
        for folder in folders:
            found = self._remote.names(chunks / folder, exists=True)
            self.is_listed = len(found) * len(folders) <= MAX_LISTED
            if not self.is_listed:
                break
            for key in keys_in(found):
                names.add(key)
        self._names = names

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
            self.failure, self._paused_until = None, 0.0
        except OSError as error:
            self._fail(str(error))

    def _fail(self, cause: str) -> None:
        self.failure, self._paused_until = cause, time.monotonic() + PAUSE_S


def _keep_in_sync(reference: "weakref.ref[RemoteModelStore]", is_synced: threading.Event) -> None:
    """Sync even while no call comes, so that what is forgotten leaves an idle machine's cache."""
    while model_store := reference():
        began = time.monotonic()
        model_store._attempt(model_store._sync)
        pause_s = (
            PAUSE_S if model_store.failure else max(SYNC_EVERY_S, 4 * (time.monotonic() - began))
        )
        del model_store
        is_synced.set()
        time.sleep(pause_s)


def _bytes_of(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _is_sound(data: bytes) -> bool:
    try:
        from_bytes(data)
    except MissError as miss:
        return isinstance(miss, LaterFormatError)
    return True
