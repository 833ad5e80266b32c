"""prefetch-rag for LangChain."""

from prefetch_rag.errors import require_extra

require_extra("langchain_core", "langchain")

from langchain_prefetch_rag.chat_model import PredictivePrefetchLLM
from langchain_prefetch_rag.retriever import AsyncPrefetchRetriever
from langchain_prefetch_rag.text_model import PredictivePrefetchTextLLM

__all__ = ["AsyncPrefetchRetriever", "PredictivePrefetchLLM", "PredictivePrefetchTextLLM"]
