"""`ask` and `serve` retrieve through this module. No filter follows their search of the index."""

from typing import NamedTuple

from prefetch_rag.config import PrefetchConfig
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.engine.request import Source, Way
from prefetch_rag.prefetch.ahead import Found, LookAhead
from prefetch_rag.prefetch.fetch import Search
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals


class Located(NamedTuple):
    """This holds the passages for a prompt, and what the engine is told of them."""

    passages: list[Passage]
    source: Source


def searching(index: Index, top_k: int) -> Search:
    """Return the search for further fetches. Each chunk's `original` is its passage."""
    return lambda query: [it.to_join() for it in index.search(query, top_k)]


def locate(
    question: str,
    first: list[Passage],
    search: Search | None = None,
    config: PrefetchConfig | None = None,
) -> Located:
    """Return a prompt's passages. A `search` adds what they lack, and serves later fetches."""
    config, found = config or PrefetchConfig(), Found([each.to_join() for each in first], [])
    if search and config.looks_ahead:
        found = LookAhead(config).run(question, found.chunks, search)
    (retrieved := RecentRetrievals()).record(question, found.chunks)
    source = Source(Way(search) if search else None, retrieved, looked_ahead=found.fetches)
    return Located([each.original for each in found.chunks], source)
