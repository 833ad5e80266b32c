"""Exact KV of prompt prefixes on disk, in segments that prompts share.

A segment is named by a hash of every token up to its end, so only the very same tokens reach it.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.files import TEMPORARY_PREFIX, require_room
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

    def write(self, segment: Segment, kv: Tensor, text: str, chunks: list[str]) -> None:
        """`text` runs up to the segment's end; `chunks` are the hashes of those begun in it."""
        require_room(self._shelf)
        facts = {"shelf": self._shelf.name, "key": segment.path.stem, "text": text}
        write_sealed(segment.path, Sealed({"kv": kv}, facts | {"chunks": json.dumps(chunks)}))

    def account(self, used: Sequence[Segment], written: Sequence[Segment]) -> None:
        for segment in reversed(used):  # so that a prompt is evicted from its end
            mark_used(segment.path)
        self._space.account(*(segment.path for segment in written))


def forget_segments(shelf: Path, keys: Collection[ChunkKey]) -> int:
    """Delete the segments that hold any part of these chunks, or were computed behind one."""
    if not keys:
        return 0
    index, digests = KeyIndex(), {key.digest for key in keys}
    for key in keys:
        index.add(key)
    texts: dict[Path, str] = {}
    doomed = set(shelf.glob(f"prefixes/*/{TEMPORARY_PREFIX}*"))
    through_chunk: set[tuple[int, str]] = set()
    for file in stored_files(shelf, "prefixes"):
        try:
            facts = read_facts(file.path)
            texts[file.path] = text = facts["text"]
            if digests.intersection(json.loads(facts["chunks"])):
                doomed.add(file.path)
            through_chunk.update((at, text[: at + key.length]) for at, key in index.find(text))
        except (MissError, KeyError, ValueError):
            doomed.add(file.path)  # it may hold anything
    # A chunk that had no id when its prompt was saved is known only by its text.
    for path, text in texts.items():
        if any(
            len(text) > at and text[: len(whole)] == whole[: len(text)]
            for at, whole in through_chunk
        ):
            doomed.add(path)
    for path in doomed:
        path.unlink(missing_ok=True)
    return len(doomed)
