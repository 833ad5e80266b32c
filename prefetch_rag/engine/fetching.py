"""Connecting the way that a call's chunks took to the prefetcher and to the chunk cache."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.engine.request import Call, Source, Way
from prefetch_rag.prefetch.factory import PrefetcherFactory
from prefetch_rag.prefetch.fetch import IS_FETCHING, Searcher
from prefetch_rag.prefetch.prefetcher import Prefetcher
from prefetch_rag.reporting.report import Report, RetrievalReport
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.util.threads import HungCalls, in_background

CALLS_CONFIGS = 16
BY_A_FETCH = "this call was made by a fetch"
CHANGED = (
    "the pipeline dropped or changed a retrieved chunk, and would not see what is fetched: move "
    "that step inside the AsyncPrefetchRetriever"
)


class Fetching:
    """Decides whether a call fetches in the middle of its answer, and sets that up."""

    def __init__(
        self,
        own: PrefetcherFactory,
        make_factory: Callable[[PrefetchConfig], PrefetcherFactory],
        chunks: ChunkCache,
    ) -> None:
        self._own = own
        self._make_factory = lru_cache(CALLS_CONFIGS)(make_factory)
        self._chunks = chunks
        self._hung_calls = HungCalls()

    def bind(self, source: Source) -> None:
        if self._own.config.names_the_way:
            self._own.prepare()
        if source.retrieved and source.is_wrapped and not self._chunks.why_unused:
            source.retrieved.subscribe(self._chunks.start_preload)

    def prepare(self, call: Call) -> Steps[PrefetcherFactory | None]:
        """Return what makes this call's prefetcher, or `None` if it has no way to fetch."""
        if not call.source.way or call.method.prefetch.mode == "off":
            return None
        if call.method.prefetch == self._own.config and self._own.is_prepared:
            return self._own
        yield Wait(prepared := in_background(partial(self._prepared, call.method.prefetch)))
        return prepared.result()

    def _prepared(self, config: PrefetchConfig) -> PrefetcherFactory:
        factory = self._own if config == self._own.config else self._make_factory(config)
        factory.prepare()
        return factory

    def prefetcher(
        self,
        factory: PrefetcherFactory | None,
        call: Call,
        match: Match,
        is_tuned: bool,
        report: Report,
    ) -> Prefetcher | None:
        config, source = call.method.prefetch, call.source
        report.retrievals += _as_the_prompt_shows(source.looked_ahead, match)
        why_not = _why_not(call, source.way, match) if factory and source.way else source.why_no_way
        if why_not and config.names_the_way:
            report.note(f"nothing was fetched mid-answer, because {why_not}")
        if why_not or not (factory and source.way):
            return None
        is_eager = config.eager_start and not match.chunks
        context = call.caller if source.way.context is None else source.way.context
        return factory.prefetcher(
            Searcher(partial(self._search_and_load, call, source.way), context),
            match.user_turn if is_eager else match.question.text,
            [match.prompt.text[each.start : each.stop] for each in match.chunks],
            is_tuned,
            call.decoding.max_new_tokens,
            max(0, config.max_retrievals - len(source.looked_ahead)),
            report,
        )

    def _search_and_load(self, call: Call, way: Way, query: str) -> list[Chunk]:
        with self._hung_calls.watch(way.identity, call.method.prefetch.timeout_s):
            chunks = _search(way, query, call.reader.loop)
        self._chunks.preload([ChunkKey.of(chunk.text) for chunk in chunks])
        return chunks


def _why_not(call: Call, way: Way, match: Match) -> str | None:
    if call.caller.get(IS_FETCHING):
        return BY_A_FETCH
    chunks, retrieved = way.chunks, call.source.retrieved
    if chunks is None:  # the question's text may stop a fetch, but it never chooses the way
        is_bare = match.user_turn.strip() == match.question.text
        chunks = retrieved.results_of(match.question.text) if retrieved and not is_bare else []
    text = "".join(match.prompt.text.split()) if chunks else ""
    return None if all("".join(each.text.split()) in text for each in chunks) else CHANGED


def _as_the_prompt_shows(
    fetches: Iterable[RetrievalReport], match: Match
) -> Iterator[RetrievalReport]:
    """A query or an id may come from a chunk that the pipeline then removed. Those stay out."""
    ids = {each.id for each in match.chunks}
    for fetch in fetches:
        if fetch.query in match.prompt.text:
            yield fetch.model_copy(
                update={"chunk_ids": [*filter(ids.__contains__, fetch.chunk_ids)]}
            )


def _search(way: Way, query: str, loop: asyncio.AbstractEventLoop | None) -> list[Chunk]:
    try:
        if way.search:
            return way.search(query)
    except (NotImplementedError, TypeError):  # how both frameworks say that it is only async
        if not way.asearch:
            raise
    assert way.asearch
    if loop:  # its clients may belong to the loop of whoever reads the answer
        return asyncio.run_coroutine_threadsafe(way.asearch(query), loop).result()
    return asyncio.run(way.asearch(query))
