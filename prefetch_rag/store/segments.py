"""Exact KV of prompt prefixes on disk, in segments that prompts share.

A segment is named by a hash of every token up to its end, so only the very same tokens reach it.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.store.keys import ChunkKey, KeyIndex
from prefetch_rag.store.sealed import (
    SUFFIX,
    MissError,
    Sealed,
    read_facts,
    read_sealed,
    write_sealed,
)
from prefetch_rag.store.space import Space, mark_used, stored_files


class Segment(NamedTuple):
    tokens: range
    path: Path


class Segments:
    def __init__(self, shelf: Path, arithmetic: str, space: Space) -> None:
        self._shelf = shelf
        self._arithmetic = arithmetic
        self._space = space

    def of(self, ids: list[int], cuts: Sequence[int]) -> Iterator[Segment]:
        digest = hashlib.sha256(f"{self._shelf.name} {self._arithmetic}".encode())
        for start, stop in zip([0, *cuts], cuts, strict=False):
            digest.update(f"{ids[start:stop]}".encode())
            name = digest.hexdigest()[:32]
            yield Segment(range(start, stop), self._shelf / "prefixes" / name[:2] / (name + SUFFIX))

    def read(self, segment: Segment) -> Tensor:
        """Raises `MissError`."""
        content = read_sealed(segment.path)
        if content.facts.get("key") != segment.path.stem:
            raise MissError("its file holds another prompt's KV")
        return content.tensors["kv"]

    def write(self, segment: Segment, kv: Tensor, text: str, chunks: dict[str, int]) -> None:
        """`text` runs up to the segment's end; `chunks` gives their offsets in it, by hash."""
        facts = {"shelf": self._shelf.name, "key": segment.path.stem, "text": text}
        write_sealed(segment.path, Sealed({"kv": kv}, facts | {"chunks": json.dumps(chunks)}))
        self._space.account(segment.path)

    def mark_used(self, segments: Sequence[Segment]) -> None:
        for segment in reversed(segments):  # so that a prompt is evicted from its end
            mark_used(segment.path)


def forget_segments(shelf: Path, keys: Collection[ChunkKey]) -> int:
    """Delete the segments that hold any part of these chunks, or were computed behind one."""
    index, digests = KeyIndex(), {key.digest for key in keys}
    for key in keys:
        index.add(key)
    texts: dict[Path, str | None] = {}
    openings: set[str] = set()
    for file in stored_files(shelf, "prefixes") if keys else []:
        texts[file.path] = None  # one that cannot be read may hold anything
        with suppress(MissError, KeyError, ValueError):
            facts = read_facts(file.path)
            text, named = facts["text"], json.loads(facts["chunks"])
            starts = [at for at, _ in index.find(text)] + [named[d] for d in digests & set(named)]
            openings.update(text[: start + 1] for start in starts)
            texts[file.path] = text
    tainted = tuple(openings)
    doomed = [path for path, text in texts.items() if text is None or text.startswith(tainted)]
    for path in doomed:
        path.unlink(missing_ok=True)
    return len(doomed)
