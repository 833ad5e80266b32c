"""prefetch-rag for LangChain."""

from langchain_prefetch_rag.chat_model import PredictivePrefetchLLM
from langchain_prefetch_rag.retriever import AsyncPrefetchRetriever

__all__ = ["AsyncPrefetchRetriever", "PredictivePrefetchLLM"]
