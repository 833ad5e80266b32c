"""Connecting a call's retriever to the prefetcher and to the chunk cache."""

import asyncio
from functools import partial

from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.context import Context
from prefetch_rag.engine.request import Call, Source
from prefetch_rag.prefetch.factory import PrefetcherFactory
from prefetch_rag.prefetch.fetch import IS_FETCHING, Searcher
from prefetch_rag.prefetch.prefetcher import Prefetcher
from prefetch_rag.reporting.report import Report
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.util.threads import HungCalls


class Fetching:
    def __init__(self, factory: PrefetcherFactory, chunks: ChunkCache) -> None:
        self._factory = factory
        self._chunks = chunks
        self._hung_calls = HungCalls()

    def bind(self, source: Source) -> None:
        if source.search:
            self._factory.prepare()
        if source.retrieved and source.is_wrapped and not self._chunks.why_unused:
            source.retrieved.subscribe(self._chunks.start_preload)

    def prefetcher(self, call: Call, context: Context, report: Report) -> Prefetcher | None:
        config, match = self._factory.config, context.match
        if not call.source.search or config.mode == "off":
            return None
        if call.caller.get(IS_FETCHING):
            report.note("nothing was fetched, because this call was made by a fetch")
            return None
        is_eager = config.eager_start and not match.chunks
        return self._factory.prefetcher(
            Searcher(partial(self._search_and_load, call), call.caller),
            match.user_turn if is_eager else match.question.text,
            [match.prompt.text[each.start : each.stop] for each in match.chunks],
            not context.sequence.fallback_reason,
            call.decoding.max_new_tokens,
            report,
        )

    def _search_and_load(self, call: Call, query: str) -> list[Chunk]:
        with self._hung_calls.watch(call.source.identity, self._factory.config.timeout_s):
            chunks = _search(call, query)
        self._chunks.preload([ChunkKey.of(chunk.text) for chunk in chunks])
        return chunks


def _search(call: Call, query: str) -> list[Chunk]:
    search, asearch = call.source.search, call.source.asearch
    assert search
    try:
        return search(query)
    except (NotImplementedError, TypeError):  # how both frameworks say that it is only async
        if not asearch:
            raise
    # Its clients may belong to the loop of whoever reads the answer.
    if loop := call.reader.loop:
        return asyncio.run_coroutine_threadsafe(asearch(query), loop).result()
    return asyncio.run(asearch(query))
