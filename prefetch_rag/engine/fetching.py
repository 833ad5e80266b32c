"""This connects the way that a call's chunks took to the prefetcher and to the chunk cache."""

import asyncio
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.engine.request import Call, Source, Way
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.prefetch.fetch import IS_FETCHING, Searcher
from prefetch_rag.prefetch.gap import Gap
from prefetch_rag.reporting.report import Report, RetrievalReport
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.util.threads import HungCalls, in_background

if TYPE_CHECKING:
    from prefetch_rag.prefetch.factory import PrefetcherFactory
    from prefetch_rag.prefetch.prefetcher import Prefetcher

CALLS_CONFIGS = 16
BY_A_FETCH = "this call was made by a fetch"
CHANGED = (
    "the pipeline dropped or changed a retrieved chunk, and would not see what is fetched: move "
    "that step inside the AsyncPrefetchRetriever"
)


class Factories:
    """This makes one model's prefetcher factories, and imports their code only at first use."""

    def __init__(self, model: LoadedModel, own: PrefetchConfig) -> None:
        self._model, self._own = model, own
        self._made = lru_cache(CALLS_CONFIGS)(self._make)
        if own.names_the_way or own.adaptation:  # bad parts or a bad file are refused at once
            self._made(own)

    def _make(self, config: PrefetchConfig) -> "PrefetcherFactory":
        from prefetch_rag.prefetch.factory import PrefetcherFactory

        return PrefetcherFactory(config, self._model)

    def prepared(self, config: PrefetchConfig) -> "PrefetcherFactory":
        """Return a factory that is ready. This may load a model, so it must not hold up others."""
        factory = self._made(config)
        factory.prepare()
        return factory

    def prepare_own(self) -> None:
        if self._own.names_the_way:
            self.prepared(self._own)

    def reset_adaptation(self) -> None:
        if self._own.adaptation and (adaptation := self._made(self._own).adaptation):
            adaptation.reset()


class Fetching:
    """This decides whether a call fetches in the middle of its answer, and sets that up."""

    def __init__(self, factories: Factories, chunks: ChunkCache) -> None:
        self._factories = factories
        self._chunks = chunks
        self._hung_calls = HungCalls()

    def bind(self, source: Source) -> None:
        self._factories.prepare_own()
        if source.retrieved and source.is_wrapped and not self._chunks.why_unused:
            source.retrieved.subscribe(self._chunks.start_preload)

    def prefetcher(
        self, call: Call, match: Match, is_tuned: bool, report: Report
    ) -> Steps["Prefetcher | None"]:
        """Return the call's prefetcher, or `None` if its answer is to fetch nothing."""
        config, source = call.method.prefetch, call.source
        report.retrievals += _as_the_prompt_shows(source.looked_ahead, match)
        way = source.way if config.mode != "off" else None
        why_not = _why_not(call, way, match) if way else source.why_no_way
        if why_not and config.names_the_way:
            report.note(f"nothing was fetched mid-answer, because {why_not}")
        if why_not or not way:
            return None
        texts = [match.prompt.text[each.start : each.stop] for each in match.chunks]
        question = match.user_turn if config.eager_start and not texts else match.question.text
        gap = Gap(question, texts) if texts and not config.names_the_way else None
        if gap and not gap.is_wide:
            return None
        yield Wait(factory := in_background(partial(self._factories.prepared, config)))
        context = call.caller if way.context is None else way.context
        return factory.result().prefetcher(
            Searcher(partial(self._search_and_load, call, way), context),
            question,
            texts,
            gap,
            is_tuned,
            call.decoding.max_new_tokens,
            [each.query for each in source.looked_ahead],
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
    """Yield the fetches of looking ahead, without the queries and ids that the prompt lacks.

    A query or an id may come from a chunk that the pipeline then removed.
    """
    ids = {each.id for each in match.chunks}
    for fetch in fetches:
        if all(word in match.prompt.text for word in fetch.query.split()):
            yield fetch.model_copy(
                update={"chunk_ids": [*filter(ids.__contains__, fetch.chunk_ids)]}
            )


def _search(way: Way, query: str, loop: asyncio.AbstractEventLoop | None) -> list[Chunk]:
    try:
        if way.search:
            return way.search(query)
    # Both frameworks raise these for a retriever that is only async.
    except (NotImplementedError, TypeError):
        if not way.asearch:
            raise
    assert way.asearch
    if loop:  # its clients may belong to the loop of whoever reads the answer
        return asyncio.run_coroutine_threadsafe(way.asearch(query), loop).result()
    return asyncio.run(way.asearch(query))
