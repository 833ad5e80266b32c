"""The LangChain retriever looks ahead, and starts loading the KV of what it returns."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    CallbackManagerForRetrieverRun,
)
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import (
    Runnable,
    RunnableConfig,
    RunnableLambda,
    RunnableSequence,
    ensure_config,
    patch_config,
)
from langchain_core.runnables.config import var_child_runnable_config
from pydantic import ConfigDict, Field, InstanceOf

from langchain_prefetch_rag.documents import as_chunk
from langchain_prefetch_rag.runs import RUNS
from prefetch_rag.chunk import Chunk
from prefetch_rag.plugin.retrieving import RetrieverState
from prefetch_rag.plugin.runs import Retrieval
from prefetch_rag.prefetch.ahead import Found

_TAKE_NO_OPTIONS = (RunnableLambda, RunnableSequence)
# LangChain and LangGraph keep their own records in a config, under keys that begin like these.
_BOOKKEEPING = ("__", "checkpoint_", "langgraph_", "lc_", "ls_")


class Request(NamedTuple):
    """A request holds the config and options that a retriever's call passed besides its query."""

    config: RunnableConfig
    options: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        """Return the options, configurable values and metadata that may restrict the results."""
        parts: dict[str, Mapping[str, Any]] = {
            "option": {name: it for name, it in self.options.items() if name != "k"},
            "configurable": self.config.get("configurable", {}),
            "metadata": self.config.get("metadata", {}),
        }
        return {
            f"{part} {name}": value
            for part, values in parts.items()
            for name, value in values.items()
            if not str(name).startswith(_BOOKKEEPING)
        }


class AsyncPrefetchRetriever(BaseRetriever):
    """This wraps a retriever, returns its results, and starts loading their stored KV.

    When it looks ahead, it also fetches what those results lack, with the call's own arguments,
    and returns these documents behind the first ones.
    """

    model_config = ConfigDict(extra="forbid")

    retriever: Runnable[str, list[Document]]
    k: int | None = Field(default=None, gt=0)
    """At most this many documents are returned. The inner retriever is asked for as many."""
    look_ahead: bool | None = None
    """With `None`, it looks ahead once a `PredictivePrefetchLLM` has been given it."""
    # This is internal. It is a field so that the copies which `configurable_fields` makes share it.
    state: InstanceOf[RetrieverState] = Field(
        default_factory=RetrieverState, exclude=True, repr=False
    )

    # A retriever is not handed its call's config, which may hold the inner one's filters.
    def invoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return super().invoke(input, config, own_config=ensure_config(config), **kwargs)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return await super().ainvoke(input, config, own_config=ensure_config(config), **kwargs)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        call = _Call(self, query, run_manager, kwargs, is_async=False)
        first = call.begin(call.search(query))
        if not call.looks_ahead:
            return call.end(Found(first, []))
        in_turn = not self.state.ahead.config.allows_threads
        return call.end(self.state.ahead.run(query, first, call.search, call.most, in_turn))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        call = _Call(self, query, run_manager, kwargs, is_async=True)
        first = call.begin(await call.asearch(query))
        if not call.looks_ahead:
            return call.end(Found(first, []))
        return call.end(await self.state.ahead.arun(query, first, call.asearch, call.most))


class _Call:
    """This carries out one call to the retriever. All its searches share arguments and config."""

    def __init__(
        self,
        owner: AsyncPrefetchRetriever,
        query: Any,
        run_manager: Any,
        options: dict[str, Any],
        is_async: bool,
    ) -> None:
        self._inner, self._state, self._query = owner.retriever, owner.state, query
        self._run_manager, self._began_ns = run_manager, time.time_ns()
        self._config = ensure_config(options.pop("own_config", None))
        request = Request(self._config, dict(options))
        self._retrieval: Retrieval | None = RUNS.retrieval_around(run_manager.run_id)
        self._state.note_arguments(arguments := request.arguments())
        if self._retrieval and self._retrieval.retriever is None:
            self._retrieval.show(owner, request, arguments, is_async, copy_context())
            self._retrieval.is_nested = self._retrieval.run != run_manager.run_id

        # Many retrievers take `k` and ignore it, and a function or a chain may not take it.
        self._k: int | None = options.pop("k", owner.k)
        takes_k = self._k is not None and not isinstance(self._inner, _TAKE_NO_OPTIONS)
        self._options = options | {"k": self._k} if takes_k else options
        limits = self._k, *_top_ns(getattr(self._inner, "base_compressor", None))
        self.most: int | None = min(filter(None, limits), default=None)
        # An input that is no string may hold a filter, which a new query would lack.
        self.looks_ahead = isinstance(query, str) and self._state.looks_ahead(owner.look_ahead)

    def search(self, query: str) -> list[Chunk]:
        with self._as_child() as config:
            return self._chunks(self._inner.invoke(query, config, **self._options))

    async def asearch(self, query: str) -> list[Chunk]:
        with self._as_child() as config:
            return self._chunks(await self._inner.ainvoke(query, config, **self._options))

    def begin(self, first: list[Chunk]) -> list[Chunk]:
        self._state.announce(str(self._query), first, self._began_ns)
        return first

    def end(self, found: Found) -> list[Document]:
        if any(each.chunk_ids for each in found.fetches):
            self._state.announce(self._query, found.chunks, self._began_ns)
        if self._retrieval:
            self._retrieval.fetches += found.fetches
        return [each.original for each in found.chunks]

    @contextmanager
    def _as_child(self) -> Iterator[RunnableConfig]:
        """Yield the config of a child run, and put it in LangChain's context variable too.

        A bound retriever takes its parent run from that variable, not from its config.
        """
        config = patch_config(self._config, callbacks=self._run_manager.get_child())
        token = var_child_runnable_config.set(config)
        try:
            yield config
        finally:
            var_child_runnable_config.reset(token)

    def _chunks(self, documents: list[Document]) -> list[Chunk]:
        return [as_chunk(each) for each in documents[: self._k]]


def _top_ns(compressor: Any) -> Iterator[int | None]:
    """Yield how many documents a reranker keeps, or each one in a pipeline of compressors."""
    yield getattr(compressor, "top_n", None)
    for step in getattr(compressor, "transformers", ()):
        yield from _top_ns(step)
