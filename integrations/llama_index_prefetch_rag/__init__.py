"""This package has prefetch-rag's retriever, LLM and ingestion step for LlamaIndex."""

from typing import TYPE_CHECKING

from prefetch_rag.errors import require_extra
from prefetch_rag.util.lazy import import_on_use

if TYPE_CHECKING:
    from llama_index_prefetch_rag.ingestion import PrebuildKV
    from llama_index_prefetch_rag.llm import PredictivePrefetchLLM
    from llama_index_prefetch_rag.responses import PrefetchEvent
    from llama_index_prefetch_rag.retriever import AsyncPrefetchRetriever

require_extra("llama_index.core", "llama-index")

__all__ = ["AsyncPrefetchRetriever", "PrebuildKV", "PredictivePrefetchLLM", "PrefetchEvent"]

# The retriever alone, in front of another vendor's LLM, does not load torch.
_HOMES = {
    "AsyncPrefetchRetriever": "retriever",
    "PrebuildKV": "ingestion",
    "PredictivePrefetchLLM": "llm",
    "PrefetchEvent": "responses",
}

if not TYPE_CHECKING:
    __getattr__ = import_on_use(__name__, _HOMES)
