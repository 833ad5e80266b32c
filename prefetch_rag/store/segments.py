"""The exact KV of prompt prefixes lies on disk in segments, which prompts share.

A segment is named by a hash of every token up to its end, so only the very same tokens reach it.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from prefetch_rag.store.keys import ANCHOR_WIDTHS, ChunkKey, KeyIndex, anchors_by_width
from prefetch_rag.store.quota import DiskQuota, mark_used, stored_files
from prefetch_rag.store.tensor_file import (
    SUFFIX,
    MissError,
    TensorFile,
    read_metadata,
    read_tensor_file,
    write_tensor_file,
)
from prefetch_rag.util.files import TEMPORARY_PREFIX, require_free_disk

OPENING = max(ANCHOR_WIDTHS)


class Segment(NamedTuple):
    tokens: range
    path: Path


class Segments:
    def __init__(self, model_store: Path, dtype: str, quota: DiskQuota) -> None:
        self._model_store = model_store
        self._dtype = dtype
        self._quota = quota

    def of(self, scope: str, ids: list[int], cuts: Sequence[int]) -> Iterator[Segment]:
        digest = hashlib.sha256(f"{self._model_store.name} {self._dtype}{scope}".encode())
        for start, stop in zip([0, *cuts], cuts, strict=False):
            digest.update(f"{ids[start:stop]}".encode())
            name = digest.hexdigest()[:32]
            yield Segment(
                range(start, stop), self._model_store / "prefixes" / name[:2] / (name + SUFFIX)
            )

    def read(self, segment: Segment) -> dict[str, Tensor]:
        """Return a segment's tensors, or raise `MissError`."""
        content = read_tensor_file(segment.path)
        if content.metadata.get("key") != segment.path.stem:
            raise MissError("its file holds another prompt's KV")
        return content.tensors

    def write(
        self, segment: Segment, tensors: dict[str, Tensor], text: str, chunks: list[str]
    ) -> None:
        """Store a segment's tensors, with what `forget` needs to find it.

        `text` runs up to the segment's end, and `chunks` are the hashes of the chunks begun in it.
        """
        require_free_disk(self._model_store)
        metadata = {"shelf": self._model_store.name, "key": segment.path.stem, "text": text}
        write_tensor_file(
            segment.path, TensorFile(tensors, metadata | {"chunks": json.dumps(chunks)})
        )

    def account(self, used: Sequence[Segment], written: Sequence[Segment]) -> None:
        for segment in reversed(used):  # In this order, a prompt is evicted from its end.
            mark_used(segment.path)
        self._quota.account(*(segment.path for segment in written))


def forget_segments(model_store: Path, keys: Collection[ChunkKey]) -> int:
    """Delete the segments that hold any part of these chunks, or were computed behind one."""
    if not (keys and (model_store / "prefixes").is_dir()):
        return 0
    index, digests = KeyIndex(), {key.digest for key in keys}
    openings = np.array([key.anchor for key in keys if key.length >= OPENING], np.int64)
    for key in keys:
        index.add(key)
    texts: dict[Path, str] = {}
    doomed = set(model_store.glob(f"prefixes/*/{TEMPORARY_PREFIX}*"))
    through_chunk: set[tuple[int, str]] = set()
    for file in stored_files(model_store, "prefixes"):
        try:
            metadata = read_metadata(file.path)
            texts[file.path] = text = metadata["text"]
            if digests.intersection(json.loads(metadata["chunks"])):
                doomed.add(file.path)
            found = index.find(text, tried_in_a_run=len(text))
            through_chunk.update((at, text[: at + key.length]) for at, key in found)
            # The rest of a chunk may have been redacted or cut off.
            begun = np.flatnonzero(np.isin(anchors_by_width(text)[OPENING], openings)).tolist()
            through_chunk.update((at, text[: at + OPENING]) for at in begun[:1])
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
