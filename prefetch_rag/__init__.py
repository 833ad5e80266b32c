"""prefetch-rag makes RAG answers from a local Hugging Face model come sooner.

The names in `__all__` are public. Every submodule is internal.
"""

from typing import TYPE_CHECKING

from prefetch_rag.errors import BusyError, ContextWindowError, PrefetchRagError
from prefetch_rag.util.lazy import import_on_use

if TYPE_CHECKING:
    from prefetch_rag.config import PrefetchConfig
    from prefetch_rag.corpus.verifier import verify
    from prefetch_rag.reporting.comparison import compare
    from prefetch_rag.reporting.report import Report, collect_reports

# These are imported at first use, so that the model's own modules need only torch and transformers.
_HOMES = {
    "PrefetchConfig": "config",
    "verify": "corpus.verifier",
    "compare": "reporting.comparison",
    "Report": "reporting.report",
    "collect_reports": "reporting.report",
}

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


if not TYPE_CHECKING:
    __getattr__ = import_on_use(__name__, _HOMES)
