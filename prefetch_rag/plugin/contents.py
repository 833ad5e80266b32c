"""Changing what the store holds, for `prebuild` and `forget`."""

import logging
from collections.abc import Callable, Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source
from prefetch_rag.errors import describe
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.building.handle import ChunkFeed
from prefetch_rag.store.keys import ChunkKey

logger = logging.getLogger(__name__)

NOTHING_FORGOTTEN = (
    "forget found nothing stored: an id is known once its chunk was prebuilt or retrieved, so "
    "pass the nodes or documents themselves, or use prebuild(source, prune=True)"
)


def build_and_prune(
    engine: Engine, feed: ChunkFeed, build: Callable[[], BuildReport]
) -> BuildReport:
    feed.unseen = engine.stored_keys()  # first, since what is stored meanwhile is not outdated
    report = build()
    if feed.unseen and not feed.is_cancelled:
        engine.forget(set(), feed.unseen)
        report.pruned = len(feed.unseen)
    return report


def forget(
    engine: Engine, chunks: Iterable[Chunk], strings: list[str], source: Source | None
) -> int:
    """A string may be the id of a chunk or of a document, or a text as `prebuild` takes it."""
    given = list(chunks)
    ids = {*strings, *(chunk.id for chunk in given)}
    for chunk in given:  # what a LangChain loader returned was stored in parts
        if chunk.sources and not engine.is_named(ChunkKey.of(chunk.text)):
            ids.update(it for it in chunk.sources if len(chunk.text) > engine.longest_part(it))
    given += [
        it
        for it in map(Chunk.of, strings)
        if " " in it.text or engine.is_named(ChunkKey.of(it.text))
    ]
    given += _looked_up(strings, source)
    deleted = engine.forget(ids, {ChunkKey.of(chunk.text) for chunk in given}, source)
    if ids and not deleted:
        logger.warning(NOTHING_FORGOTTEN)
    return deleted


def _looked_up(ids: list[str], source: Source | None) -> list[Chunk]:
    """A document that is ingested again has new ids for texts that are already stored."""
    if not (ids and source and source.look_up):
        return []
    try:
        return source.look_up(list(dict.fromkeys(ids)))
    except NotImplementedError:
        return []
    except Exception as error:  # the rest must still be deleted
        logger.warning("forget could not look up its ids in the retriever: %s", describe(error))
        return []
