"""LangChain's documents as chunks."""

from typing import Any

from langchain_core.documents import Document

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk


def as_chunk(document: Any) -> Chunk:
    if not isinstance(document, Document):
        raise PrefetchRagError(f"expected a LangChain Document, got {type(document).__name__}")
    return Chunk.of(document.page_content, document.id, document, document.metadata)
