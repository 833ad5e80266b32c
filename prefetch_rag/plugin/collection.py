"""`CollectionChunks` reads every chunk out of a Chroma collection."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prefetch_rag.chunk import Chunk

logger = logging.getLogger(__name__)

PAGE = 300  # Chroma Cloud returns at most this many records at once.


@dataclass(frozen=True)
class CollectionChunks:
    collection: Any

    def __iter__(self) -> Iterator[Chunk]:
        # The ids are listed first, because a slow reader's offsets would skip records once others
        # were deleted.
        offsets = range(0, self.collection.count(), PAGE)
        pages = [self.collection.get(include=[], limit=PAGE, offset=at)["ids"] for at in offsets]
        for ids in filter(None, pages):
            page = self.collection.get(ids, include=["documents", "metadatas"])
            for id, text, metadata in zip(
                page["ids"], page["documents"], page["metadatas"], strict=True
            ):
                if text is None:
                    logger.warning("record %r has no text, and was skipped", id)
                else:
                    yield Chunk.of(text, id, metadata=metadata)


def is_collection(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("get", "count", "upsert"))
