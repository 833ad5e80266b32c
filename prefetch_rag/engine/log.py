"""This module logs what the reports say, because most pipelines drop them."""

import logging
import re

from prefetch_rag.engine.request import Call
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.reporting.report import Report
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.lru import Lru

logger = logging.getLogger(__name__)

# A prompt this long with no known chunk in it probably holds some that we were not shown. With
# an empty store, less is enough to suspect that.
CONTEXT_TOKENS, CONTEXT_TOKENS_IF_EMPTY = 400, 128
NO_CHUNKS = (
    "no stored chunk was found in a long prompt, and nothing is being stored. If it holds "
    "documents that no retriever returned, as from `similarity_search`, call "
    "`llm.prebuild(vectorstore)`, or retrieve through `vectorstore.as_retriever()`"
)

_warned: Lru[tuple[str, str], bool] = Lru(1000)


def log_path(model: LoadedModel) -> None:
    runtime = model.runtime
    logger.info("%s runs on %s: %s", model.name, runtime.device, runtime.backend.description)
    if runtime.why_no_kernels:
        advice = "`prefetch-rag doctor` says more"
        _warn_once(
            model.name, f"it runs without the compiled kernels: {runtime.why_no_kernels}; {advice}"
        )


class CallLog:
    def __init__(self, model: str, chunks: ChunkCache, uses_chunks: bool) -> None:
        self._model = model
        self._chunks = chunks
        self._uses_chunks = uses_chunks

    def write(self, call: Call, report: Report) -> None:
        logger.debug(
            "%s: %d prompt tokens, %d reused, %d recomputed; %d of %d chunks hit; "
            "%d output tokens; first token %.3f s, all %.3f s; %s",
            *(self._model, report.prompt_tokens, report.reused_tokens, report.repaired_tokens),
            *(sum(each.hit for each in report.chunks), len(report.chunks), report.output_tokens),
            *(report.ttft_s or 0, report.total_s, report.finish_reason),
        )
        if report.finish_reason == "cancelled":  # the caller has the error
            return
        causes = list(report.notes)
        causes += [f"a fetch failed: {it.error}" for it in report.retrievals if it.error]
        if self._uses_chunks:
            missed = (
                it.reason for it in report.chunks if it.reason and it.reason not in report.notes
            )
            causes += [f"a chunk was computed in full: {reason}" for reason in missed]
            if self._may_hold_unseen_chunks(call, report):
                causes.append(NO_CHUNKS)
        for cause in causes:
            _warn_once(self._model, cause)

    def _may_hold_unseen_chunks(self, call: Call, report: Report) -> bool:
        store, retrieved = self._chunks.model_store, call.source.retrieved
        if report.chunks or self._chunks.why_unused or store.failure:
            return False
        # The pipeline does use the wrapped retriever.
        if call.source.is_wrapped and retrieved and retrieved.latest():
            return False
        if (
            isinstance(chat := call.request, Chat)
            and chat.tools
            and chat.messages[-1].role != "tool"
        ):
            return False  # an agent has yet to search
        least = CONTEXT_TOKENS_IF_EMPTY if store.is_empty() else CONTEXT_TOKENS
        return report.prompt_tokens - report.reused_tokens > least


def _warn_once(model: str, cause: str) -> None:
    """Warn once for each model and cause. Causes that differ only in their figures are one."""
    key = model, re.sub(r"\d+", "", cause)
    level = logging.DEBUG if _warned.get(key) else logging.WARNING
    _warned.put(key, True)
    logger.log(level, "%s: %s", model, printable(cause))
