"""LangChain retrievers and documents, translated for the engine."""

from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    CallbackManagerForRetrieverRun,
)
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableBinding
from pydantic import ConfigDict, PrivateAttr

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine import Source
from prefetch_rag.reuse.retrieved import Retrieved


class AsyncPrefetchRetriever(BaseRetriever):
    """Returns another retriever's results untouched, and starts loading their KV."""

    model_config = ConfigDict(extra="forbid")

    retriever: Runnable[str, list[Document]]
    _retrieved: Retrieved = PrivateAttr(default_factory=Retrieved)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        documents = self.retriever.invoke(query, {"callbacks": run_manager.get_child()}, **kwargs)
        return self._announce(query, documents)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        pending = self.retriever.ainvoke(query, {"callbacks": run_manager.get_child()}, **kwargs)
        return self._announce(query, await pending)

    def _announce(self, query: str, documents: list[Document]) -> list[Document]:
        self._retrieved.record(str(query), [as_chunk(document) for document in documents])
        return documents


def as_chunk(document: Any) -> Chunk:
    if not isinstance(document, Document):
        raise PrefetchRagError(f"expected a LangChain Document, got {type(document).__name__}")
    return Chunk.of(document.page_content, document.id)


def as_source(retriever: Any) -> Source:
    if not isinstance(retriever, Runnable):
        raise PrefetchRagError(
            f"retriever must be a LangChain retriever, got {type(retriever).__name__}"
        )
    inner = retriever
    while isinstance(inner, RunnableBinding):  # from `with_config` or `bind`
        inner = inner.bound
    retrieved = inner._retrieved if isinstance(inner, AsyncPrefetchRetriever) else None
    if isinstance(retriever, AsyncPrefetchRetriever):
        retriever = retriever.retriever
    return Source(lambda query: [as_chunk(each) for each in retriever.invoke(query)], retrieved)
