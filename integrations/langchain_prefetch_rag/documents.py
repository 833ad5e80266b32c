"""LangChain's documents are translated into the engine's chunks."""

from typing import Any

from langchain_core.documents import Document
from langchain_core.stores import BaseStore

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk


def as_chunk(document: Any) -> Chunk:
    if not isinstance(document, Document):
        raise PrefetchRagError(f"expected a LangChain Document, got {type(document).__name__}")
    return Chunk.of(document.page_content, document.id, document, document.metadata)


def has_parents(retriever: Any) -> bool:
    """Say whether a retriever returns whole documents, as `ParentDocumentRetriever` does."""
    return isinstance(getattr(retriever, "docstore", None), BaseStore)


def parents_of(retriever: Any) -> list[Document]:
    """Return a parent retriever's documents. Their keys serve as ids where they have none."""
    keys = list(retriever.docstore.yield_keys())
    held = zip(keys, retriever.docstore.mget(keys), strict=True)
    return [
        it.model_copy(update={"id": it.id or key}) for key, it in held if isinstance(it, Document)
    ]
