"""Faster RAG answers on a local Hugging Face model.

The names in `__all__` are public. Every submodule is internal.
"""

from prefetch_rag.comparison import compare
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.errors import BusyError, ContextWindowError, PrefetchRagError
from prefetch_rag.report import Report, collect_reports
from prefetch_rag.verifier import verify

__all__ = [
    "BusyError",
    "ContextWindowError",
    "PrefetchConfig",
    "PrefetchRagError",
    "Report",
    "collect_reports",
    "compare",
    "verify",
]
