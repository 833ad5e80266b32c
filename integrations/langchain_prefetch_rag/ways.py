"""An LLM's retriever, translated for the engine."""

from typing import Any

from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableSequence,
    ensure_config,
    patch_config,
)

from langchain_prefetch_rag.documents import as_chunk, has_parents
from langchain_prefetch_rag.retriever import AsyncPrefetchRetriever, Request
from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.request import Way
from prefetch_rag.plugin.runs import Retrieval
from prefetch_rag.plugin.ways import Given


def as_given(retriever: Any) -> Given:
    if not isinstance(retriever, Runnable):
        raise PrefetchRagError(
            f"retriever must be a LangChain retriever, got {type(retriever).__name__}"
        )
    head, bound = retriever, set[str]()
    while isinstance(head, RunnableBinding | RunnableSequence):  # from `bind`, or `retriever | f`
        if isinstance(head, RunnableBinding):
            bound.update(Request(head.config, dict(head.kwargs)).arguments())
        head = head.first if isinstance(head, RunnableSequence) else head.bound
    store = getattr(inner := getattr(head, "retriever", head), "vectorstore", None)
    return Given(
        head,
        head._state if isinstance(head, AsyncPrefetchRetriever) else None,
        None if store is None else lambda ids: list(map(as_chunk, store.get_by_ids(ids))),
        frozenset(bound),
        inner if has_parents(inner) else store,
    )


def way_through(retriever: Runnable[str, Any], retrieval: Retrieval | None) -> Way:
    """Call the retriever as the pipeline did, but as a part of the run that calls the LLM."""
    caller = ensure_config()
    own, options = retrieval.request if retrieval else Request(caller, {})
    config = patch_config(own, callbacks=caller.get("callbacks") or [])  # type: ignore[arg-type]

    def search(query: str) -> list[Chunk]:
        return list(map(as_chunk, retriever.invoke(query, config, **options)))

    async def asearch(query: str) -> list[Chunk]:
        return list(map(as_chunk, await retriever.ainvoke(query, config, **options)))

    return Way(search, asearch)
