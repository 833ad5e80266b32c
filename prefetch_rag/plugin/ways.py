"""This module chooses the way by which a call may fetch in the middle of its answer.

A way that we know whole is always used. Otherwise the user may say that the LLM's retriever is the
whole way. That is believed, unless the call shows otherwise or may have had unseen arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.engine.request import Source, Way
from prefetch_rag.plugin.retrieving import RetrieverState, states_within
from prefetch_rag.plugin.runs import Retrieval

NO_RETRIEVER = "the LLM has no retriever"
UNSEEN = (
    "the arguments of this prompt's retrieval cannot be seen: make an AsyncPrefetchRetriever the "
    "pipeline's outermost retriever, and give it to the LLM"
)
ANOTHER = (
    "this prompt's chunks came from another retriever than the LLM's: use `llm.with_retriever`"
)
UNTIED = (
    "its retriever is called with arguments, and this call was not made in the same run as a "
    "retrieval: make both calls within one chain, graph or span"
)
AMBIGUOUS = "the retrievals that led to this prompt had different arguments or context variables"
UNCONFIRMED = "the retrieval before it found nothing, so it may have been another prompt's"


class Given(NamedTuple):
    """This describes the retriever that an LLM was given."""

    head: Any = None
    """This is the retriever inside any wrappers, which a pipeline's retrieval would show."""
    state: RetrieverState | None = None
    """This is set if the head is an `AsyncPrefetchRetriever`."""
    look_up: Callable[[list[str]], list[Chunk]] | None = None
    bound: frozenset[str] = frozenset()
    """These are the names of the arguments that it passes to its head on every call."""
    is_nested: bool = False
    """Its head stands inside another retriever, which passes its arguments on."""
    holder: Any = None
    """This is the vector store or index behind it, as `prebuild` would take it."""


class Lead(NamedTuple):
    """A lead is what the framework shows of how an LLM call came about."""

    retrievals: Sequence[Retrieval] = ()
    way: Way | None = None
    """This is an engine's own retrieval, with all its steps."""
    is_whole: bool = False
    """Nothing that we cannot see stands between that way and the model."""


def with_way(
    source: Source,
    given: Given,
    lead: Lead,
    config: PrefetchConfig,
    way_through: Callable[[Retrieval | None], Way],
) -> Source:
    """Return the source of one call. `way_through` calls the LLM's retriever as a retrieval did."""
    latest = lead.retrievals[-1] if lead.retrievals else None
    source = replace(source, looked_ahead=latest.fetches if latest else ())
    if not config.names_the_way:
        return replace(source, way=lead.way if lead.is_whole else None)
    if lead.way:
        return replace(source, way=lead.way)
    if why_not := _why_not_named(given, lead.retrievals):
        return replace(source, why_no_way=why_not)
    way = replace(way_through(latest), identity=id(given.head), chunks=None)
    if latest:
        chunks = [chunk for each in lead.retrievals for chunk in each.chunks]
        # A retriever's async method may hold checks that its other one lacks.
        methods: dict[str, Any] = {"search" if latest.is_async else "asearch": None}
        way = replace(way, chunks=chunks, context=latest.context, **methods)
    return replace(source, way=way)


def _why_not_named(given: Given, retrievals: Sequence[Retrieval]) -> str | None:
    if given.head is None:
        return NO_RETRIEVER
    if not retrievals:
        names = (name for state in states_within(given.head) for name in state.argument_names)
        return None if given.bound.issuperset(names) else UNTIED
    if any(it.retriever is None or (it.is_nested and not given.is_nested) for it in retrievals):
        return UNSEEN
    if any(each.retriever is not given.head for each in retrievals):
        return ANOTHER
    if not all(each.is_made_like(retrievals[0]) for each in retrievals[1:]):
        return AMBIGUOUS
    if retrievals[0].arguments and not any(each.chunks for each in retrievals):
        return UNCONFIRMED
    return None
