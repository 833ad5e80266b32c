"""LangChain retrievers and documents, translated for the engine."""

from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    CallbackManagerForRetrieverRun,
    Callbacks,
)
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from pydantic import ConfigDict, Field, PrivateAttr

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine import Source
from prefetch_rag.reuse.retrieved import Retrieved


class AsyncPrefetchRetriever(BaseRetriever):
    """Returns another retriever's results untouched, and starts loading their KV."""

    model_config = ConfigDict(extra="forbid")

    retriever: Runnable[str, list[Document]]
    k: int | None = Field(default=None, gt=0)
    """How many documents to ask it for, in place of its own number."""
    _retrieved: Retrieved = PrivateAttr(default_factory=Retrieved)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return self._announce(query, self._search(query, run_manager.get_child(), **kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        options = self._options(kwargs)
        pending = self.retriever.ainvoke(query, {"callbacks": run_manager.get_child()}, **options)
        return self._announce(query, _first(await pending, options))

    def _search(self, query: str, callbacks: Callbacks = None, **kwargs: Any) -> list[Document]:
        options = self._options(kwargs)
        config: RunnableConfig = {"callbacks": callbacks} if callbacks else {}
        return _first(self.retriever.invoke(query, config, **options), options)

    def _options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {"k": self.k} | kwargs if self.k else kwargs

    def _announce(self, query: str, documents: list[Document]) -> list[Document]:
        self._retrieved.record(str(query), [as_chunk(document) for document in documents])
        return documents


def _first(documents: list[Document], options: dict[str, Any]) -> list[Document]:
    """Many retrievers take `k` and ignore it."""
    return documents[: options["k"]] if options.get("k") else documents


def as_chunk(document: Any) -> Chunk:
    if not isinstance(document, Document):
        raise PrefetchRagError(f"expected a LangChain Document, got {type(document).__name__}")
    return Chunk.of(document.page_content, document.id, document)


def as_source(retriever: Any) -> Source:
    if not isinstance(retriever, Runnable):
        raise PrefetchRagError(
            f"retriever must be a LangChain retriever, got {type(retriever).__name__}"
        )
    inner = retriever
    while isinstance(inner, RunnableBinding):  # from `with_config` or `bind`
        inner = inner.bound
    retrieved = inner._retrieved if isinstance(inner, AsyncPrefetchRetriever) else None
    search: Any = retriever.invoke
    if isinstance(retriever, AsyncPrefetchRetriever):
        search = retriever._search
    return Source(lambda query: [as_chunk(each) for each in search(query)], retrieved)
