"""LangChain retrievers and documents, translated for the engine."""

from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    CallbackManagerForRetrieverRun,
)
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableConfig,
    RunnableLambda,
    RunnableSequence,
    ensure_config,
)
from pydantic import ConfigDict, Field, PrivateAttr

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.request import Source
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals

_TAKE_NO_OPTIONS = (RunnableLambda, RunnableSequence)


class AsyncPrefetchRetriever(BaseRetriever):
    """Returns another retriever's results untouched, and starts loading their KV."""

    model_config = ConfigDict(extra="forbid")

    retriever: Runnable[str, list[Document]]
    k: int | None = Field(default=None, gt=0)
    """The most documents to return. It is passed on, so a vector store finds that many."""
    _retrieved: RecentRetrievals = PrivateAttr(default_factory=RecentRetrievals)

    # A retriever is not handed its call's config, which may hold the inner one's filters.
    def invoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return super().invoke(input, config, configurable=_configurable(config), **kwargs)

    async def ainvoke(
        self, input: str, config: RunnableConfig | None = None, **kwargs: Any
    ) -> list[Document]:
        return await super().ainvoke(input, config, configurable=_configurable(config), **kwargs)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return self._announce(query, self._search(query, _inner(run_manager, kwargs), **kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        config = _inner(run_manager, kwargs)
        return self._announce(query, await self._asearch(query, config, **kwargs))

    async def _asearch(
        self, query: str, config: RunnableConfig | None = None, /, **kwargs: Any
    ) -> list[Document]:
        k, options = self._options(kwargs)
        return (await self.retriever.ainvoke(query, config, **options))[:k]

    def _search(
        self, query: str, config: RunnableConfig | None = None, /, **kwargs: Any
    ) -> list[Document]:
        k, options = self._options(kwargs)
        return self.retriever.invoke(query, config, **options)[:k]

    def _options(self, kwargs: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
        """Many retrievers take `k` and ignore it, and a function or a chain may not take it."""
        k = kwargs.pop("k", self.k)
        takes_k = k is not None and not isinstance(self.retriever, _TAKE_NO_OPTIONS)
        return k, kwargs | {"k": k} if takes_k else kwargs

    def _announce(self, query: str, documents: list[Document]) -> list[Document]:
        self._retrieved.record(str(query), [as_chunk(document) for document in documents])
        return documents


def _configurable(config: RunnableConfig | None) -> dict[str, Any]:
    return ensure_config(config).get("configurable", {})


def _inner(run_manager: Any, kwargs: dict[str, Any]) -> RunnableConfig:
    return {"callbacks": run_manager.get_child(), "configurable": kwargs.pop("configurable", {})}


def as_chunk(document: Any) -> Chunk:
    if not isinstance(document, Document):
        raise PrefetchRagError(f"expected a LangChain Document, got {type(document).__name__}")
    return Chunk.of(document.page_content, document.id, document, document.metadata)


def as_source(retriever: Any) -> Source:
    if not isinstance(retriever, Runnable):
        raise PrefetchRagError(
            f"retriever must be a LangChain retriever, got {type(retriever).__name__}"
        )
    inner = retriever
    while isinstance(inner, RunnableBinding):  # from `with_config` or `bind`
        inner = inner.bound
    retrieved = inner._retrieved if isinstance(inner, AsyncPrefetchRetriever) else None
    is_ours = isinstance(retriever, AsyncPrefetchRetriever)
    own: Any = retriever
    search, asearch = (own._search, own._asearch) if is_ours else (own.invoke, own.ainvoke)

    async def chunks_of(query: str) -> list[Chunk]:
        return [as_chunk(each) for each in await asearch(query)]

    store = getattr(getattr(inner, "retriever", inner), "vectorstore", None)
    return Source(
        lambda query: [as_chunk(each) for each in search(query)],
        retrieved,
        look_up=None if store is None else lambda ids: list(map(as_chunk, store.get_by_ids(ids))),
        asearch=chunks_of,
    )
