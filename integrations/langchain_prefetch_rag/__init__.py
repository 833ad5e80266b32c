"""This package has prefetch-rag's retriever, chat model and text model for LangChain."""

from typing import TYPE_CHECKING

from prefetch_rag.errors import require_extra
from prefetch_rag.util.lazy import import_on_use

if TYPE_CHECKING:
    from langchain_prefetch_rag.chat_model import PredictivePrefetchLLM
    from langchain_prefetch_rag.retriever import AsyncPrefetchRetriever
    from langchain_prefetch_rag.text_model import PredictivePrefetchTextLLM

require_extra("langchain_core", "langchain")

__all__ = ["AsyncPrefetchRetriever", "PredictivePrefetchLLM", "PredictivePrefetchTextLLM"]

# The retriever alone, in front of another vendor's LLM, does not load torch.
_HOMES = {
    "AsyncPrefetchRetriever": "retriever",
    "PredictivePrefetchLLM": "chat_model",
    "PredictivePrefetchTextLLM": "text_model",
}

if not TYPE_CHECKING:
    __getattr__ = import_on_use(__name__, _HOMES)
