"""prefetch-rag for LlamaIndex."""

from prefetch_rag.errors import require_extra

require_extra("llama_index.core", "llama-index")

from llama_index_prefetch_rag.ingestion import PrebuildKV
from llama_index_prefetch_rag.llm import PredictivePrefetchLLM
from llama_index_prefetch_rag.responses import PrefetchEvent
from llama_index_prefetch_rag.retriever import AsyncPrefetchRetriever

__all__ = ["AsyncPrefetchRetriever", "PrebuildKV", "PredictivePrefetchLLM", "PrefetchEvent"]
