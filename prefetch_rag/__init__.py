"""Faster RAG answers on a local Hugging Face model.

The names in `__all__` are public. Every submodule is internal.
"""

from prefetch_rag.config import PrefetchConfig
from prefetch_rag.corpus.verifier import verify
from prefetch_rag.errors import BusyError, ContextWindowError, PrefetchRagError
from prefetch_rag.reporting.comparison import compare
from prefetch_rag.reporting.report import Report, collect_reports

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
