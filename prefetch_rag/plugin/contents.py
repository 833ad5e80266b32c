"""These functions change what the store holds, for `prebuild` and `forget`."""

import logging
import operator
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel

from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.request import Source
from prefetch_rag.engine.upkeep import Upkeep
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.plugin.collection import CollectionChunks, is_collection
from prefetch_rag.plugin.origins import living_origins
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.building.handle import ChunkFeed
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.origins import LIST, Origin

logger = logging.getLogger(__name__)

UNKNOWN_IDS = (
    "forget found nothing stored: an id is known once its chunk was prebuilt or retrieved, so "
    "pass the nodes or documents themselves, or use prebuild(source, prune=True)"
)
UNKNOWN_TEXTS = "forget found nothing stored under the texts or the ids of these documents"
UNKNOWN_ORIGIN = (
    "prune left %d chunks in the default store, because nothing says which source they came from: "
    "call forget on them, or give this application a store= of its own"
)
_DOCUMENT_MARKS = ("page_content", "get_content")


def items_of(held: Any) -> tuple[Iterable[Any], int | None]:
    """Return the documents in a list or a Chroma collection, and their number if it is known."""
    if is_collection(held):
        return CollectionChunks(held), int(held.count())
    if isinstance(held, str) or any(hasattr(held, it) for it in _DOCUMENT_MARKS):
        held = [held]
    if isinstance(held, BaseModel) or not isinstance(held, Iterable):
        kind = type(held).__name__
        instead = "its vector store, its index or " if "Retriever" in kind else ""
        raise PrefetchRagError(f"cannot list what a {kind} holds: pass {instead}its documents")
    # A list is copied, because the caller may change it while it is built in the background.
    return list(held) if isinstance(held, list) else held, operator.length_hint(held) or None


def build_from(
    upkeep: Upkeep, feed: ChunkFeed, origin: Origin, build: Callable[[], BuildReport], prune: bool
) -> BuildReport:
    """Run a build of a source's chunks, note where they came from, and prune if asked to."""
    pruning = upkeep.begin_pruning(origin, living_origins()) if prune else None
    if origin != LIST:  # Claim them now, as another source may be pruned during this build.
        upkeep.claim(origin, feed.keys_ahead(), feed.began_ns)
    try:
        report = build()
    finally:
        upkeep.claim(origin, feed.listed.keys, feed.began_ns)
    if pruning and not feed.is_cancelled:
        report.pruned, report.spared, unknown = upkeep.finish_pruning(pruning, feed.listed)
        if unknown:
            logger.warning(UNKNOWN_ORIGIN, unknown)
    return report


def forget(
    upkeep: Upkeep, chunks: Iterable[Chunk], strings: list[str], source: Source | None
) -> int:
    """Delete chunks from the store, and return the number of entries that were deleted.

    A string may be the id of a chunk or of a document, or a text as `prebuild` takes it.
    """
    given = list(chunks)
    named = [*given, *(Chunk.of(it, it) for it in strings)]
    ids = {*strings, *(chunk.id for chunk in given)}
    for chunk in given:  # what a LangChain loader returned was stored in parts
        if chunk.sources and not upkeep.is_named(ChunkKey.of(chunk.text)):
            ids.update(it for it in chunk.sources if len(chunk.text) > upkeep.longest_part(it))
    given += [
        it
        for it in map(Chunk.of, strings)
        if " " in it.text or upkeep.is_named(ChunkKey.of(it.text))
    ]
    given += _looked_up(strings, source)
    keys = {ChunkKey.of(chunk.text) for chunk in given}
    if source and source.retrieved:  # it may have given a chunk an id that the store lacks
        keys |= source.retrieved.keys_under(ids)
        if source.is_overheard:  # Otherwise a new name for the text would be disputed.
            source.retrieved.discard(keys)
    is_repeated = all(upkeep.was_forgotten(it) for it in named)
    deleted = upkeep.forget(ids, keys)
    if not (deleted or is_repeated):
        logger.warning(UNKNOWN_IDS if strings else UNKNOWN_TEXTS)
    return deleted


def _looked_up(ids: list[str], source: Source | None) -> list[Chunk]:
    """Ask the retriever for the chunks that have these ids.

    A document that is ingested again has new ids for texts that are already stored.
    """
    if not (ids and source and source.look_up):
        return []
    try:
        return source.look_up(list(dict.fromkeys(ids)))
    except NotImplementedError:
        return []
    except Exception as error:  # the rest must still be deleted
        logger.warning("forget could not look up its ids in the retriever: %s", describe(error))
        return []
