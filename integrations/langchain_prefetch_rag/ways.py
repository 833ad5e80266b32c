"""The LangChain retriever that an LLM was given is translated for the engine."""

from typing import Any

from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import (
    Runnable,
    RunnableSequence,
    RunnableWithFallbacks,
    ensure_config,
    patch_config,
)
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.configurable import DynamicRunnable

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
    head, bound, is_nested = retriever, set[str](), False
    while (called := _called_first_by(head)) is not None:
        if isinstance(head, RunnableBindingBase):
            bound.update(Request(head.config, dict(head.kwargs)).arguments())
        head, is_nested = called, is_nested or isinstance(head, BaseRetriever)
    store = getattr(inner := getattr(head, "retriever", head), "vectorstore", None)
    return Given(
        head,
        # A compressor may rewrite documents, so its results are overheard.
        head.state if isinstance(head, AsyncPrefetchRetriever) and not is_nested else None,
        None if store is None else lambda ids: list(map(as_chunk, store.get_by_ids(ids))),
        frozenset(bound),
        is_nested,
        inner if has_parents(inner) else store,
    )


def _called_first_by(wrapper: Any) -> Any:
    """Return the runnable that a wrapper hands its query and arguments to, if it is one."""
    if isinstance(wrapper, RunnableBindingBase):
        return wrapper.bound
    if isinstance(wrapper, RunnableSequence):
        return wrapper.first
    if isinstance(wrapper, RunnableWithFallbacks):
        return wrapper.runnable
    if isinstance(wrapper, DynamicRunnable):
        return wrapper.default
    return wrapper.base_retriever if hasattr(wrapper, "base_compressor") else None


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
