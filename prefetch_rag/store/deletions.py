"""Tombstones say what was deleted and when, so that no process stores it again unasked.

A tombstone holds neither a text nor an id. It holds a short hash of one, and a time.
"""

import heapq
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.store.keys import MIN_CHARACTERS, ChunkKey, anchors_by_width
from prefetch_rag.store.records import Records
from prefetch_rag.util.files import write_atomically

MARK = "last-forget"
TOMBSTONES = "forgotten"
# A prune's tombstone has this name. It stands for the chunks that were retrieved, but never stored.
PRUNE = "prune"
MAX_RECORDS = 32
MAX_KEPT = 250_000
_TEXT_DIGITS, _ID_DIGITS = 8, 12

Tombstones = dict[str, int]
"""This maps each name to the time of its latest deletion, in nanoseconds since the epoch."""


def text_name(key: ChunkKey) -> str:
    return f"{key.anchor:08x}-{key.length}-{key.digest[:_TEXT_DIGITS]}"


def id_name(id_hash: str) -> str:
    return id_hash[:_ID_DIGITS]


class TombstoneLog:
    """Each deletion adds a record. Once there are many, they are merged into one."""

    def __init__(self, records: Records) -> None:
        self.times: Tombstones = {}
        self._records = records
        self._read: set[str] = set()
        self._lock = threading.RLock()

    def refresh(self) -> None:
        with self._lock:
            tried = set(self._read)
            # A merge may replace the records while they are read, so they are listed again.
            while new := (names := self._records.names()) - tried:
                tried |= new
                for name, record in self._records.read(new).items():
                    self._learn(record.get("tombstones", {}))
                    self._read.add(name)
            self._read &= names

    def append(self, tombstones: Tombstones) -> None:
        """Add tombstones. They hold in this process even if writing them raises `OSError`."""
        with self._lock:
            self._learn(tombstones)
            self.refresh()
            merged = set(self._read) if len(self._read) >= MAX_RECORDS else set()
            if merged:
                newest = heapq.nlargest(MAX_KEPT, self.times.items(), key=itemgetter(1))
                tombstones = dict(newest) | tombstones
            self._records.write(name := uuid.uuid4().hex, {"tombstones": tombstones})
            self._read.add(name)
            for name in merged:
                self._records.delete(name)

    def _learn(self, tombstones: Tombstones) -> None:
        # This makes a new dict, because other threads read the old one without the lock.
        self.times = self.times | later_than(self.times, tombstones)


def later_than(known: Tombstones, others: Tombstones) -> Tombstones:
    return {name: at for name, at in others.items() if at > known.get(name, 0)}


class Trace(NamedTuple):
    """A trace is a stretch of text that is a deleted chunk, or that begins as one did."""

    start: int
    stop: int
    digest: str | None
    """This is the chunk's hash, if the whole of it stands there."""


class Deletions:
    """This records and follows the deletions of all processes that share a folder."""

    def __init__(self, root: Path) -> None:
        self._mark = root / MARK
        self._log = TombstoneLog(Records(root / TOMBSTONES))
        self._own_marks = 0
        self._by_anchor: tuple[Tombstones, dict[int, list[tuple[int, str]]]] = {}, {}

    def mark(self) -> tuple[int, int] | None:
        """Return a value that changes whenever any process deletes anything."""
        try:
            return self._mark.stat().st_mtime_ns, self._own_marks
        except OSError:
            return (0, self._own_marks) if self._own_marks else None

    def add(self, tombstones: Tombstones) -> None:
        """Record deletions for every process. If that raises `OSError`, only this one knows."""
        try:
            if tombstones:
                self._log.append(tombstones)
        finally:
            self._move_mark()

    def note_prune(self) -> None:
        """Record a prune that deleted nothing. It leaves the mark, and so every cache, alone."""
        with suppress(OSError):
            self._log.append({PRUNE: time.time_ns()})

    def _move_mark(self) -> None:
        with suppress(OSError):  # on a full disk, the file's time can still be set
            write_atomically(self._mark, b"")
        try:
            os.utime(self._mark, ns=(now := time.time_ns(), now))
        except OSError:
            self._own_marks += 1

    def tombstones(self) -> Tombstones:
        self._log.refresh()
        return self._log.times

    def time_of(self, chunk: Chunk) -> int:
        """Return when a chunk's text, id or document was last deleted, or 0 if none ever was."""
        if not (times := self.tombstones()):
            return 0
        ids = (id_name(content_hash(id)) for id in (chunk.id, *chunk.sources))
        return max(times.get(name, 0) for name in (text_name(ChunkKey.of(chunk.text)), *ids))

    def traces_in(self, text: str) -> Iterator[Trace]:
        """Find deleted chunks in a text. The opening of one counts, as the rest may be redacted."""
        deleted = self._texts_by_anchor()
        if not deleted:
            return
        for width, hashes in anchors_by_width(text).items():
            for start, anchor in enumerate(hashes.tolist()):
                for length, digits in deleted.get(anchor, ()):
                    if (digest := content_hash(text[start : start + length])).startswith(digits):
                        yield Trace(start, start + length, digest)
                    elif width > MIN_CHARACTERS:
                        yield Trace(start, start + width, None)

    def _texts_by_anchor(self) -> dict[int, list[tuple[int, str]]]:
        if (times := self.tombstones()) is not self._by_anchor[0]:
            found = defaultdict(list)
            for anchor, length, digits in (it.split("-") for it in times if "-" in it):
                found[int(anchor, 16)].append((int(length), digits))
            self._by_anchor = times, dict(found)
        return self._by_anchor[1]


def tombstones_for(
    ids: Iterable[str], keys: Iterable[ChunkKey], is_prune: bool = False
) -> Tombstones:
    names = [*(id_name(content_hash(id)) for id in ids), *map(text_name, keys)]
    return dict.fromkeys(names + [PRUNE] * is_prune, time.time_ns())
