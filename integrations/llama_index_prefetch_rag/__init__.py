"""prefetch-rag for LlamaIndex."""

from llama_index_prefetch_rag.llm import PredictivePrefetchLLM
from llama_index_prefetch_rag.retriever import AsyncPrefetchRetriever

__all__ = ["AsyncPrefetchRetriever", "PredictivePrefetchLLM"]
