"""Logging what the reports say, because most pipelines drop them."""

import logging
import re

from prefetch_rag.engine.request import Call
from prefetch_rag.model.generation_config import NOT_APPLIED
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reporting.report import Report
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.lru import Lru

logger = logging.getLogger(__name__)

# A prompt this long with no known chunk in it probably holds some that we were not shown.
CONTEXT_TOKENS = 400
NO_CHUNKS = (
    "no stored chunk was found in a long prompt, and none is being stored: call `llm.prebuild`, "
    "or give the pipeline and the LLM the same AsyncPrefetchRetriever"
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
    def __init__(self, model: str, uses_chunks: bool) -> None:
        self._model = model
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
            is_long = report.prompt_tokens - report.reused_tokens > CONTEXT_TOKENS
            is_explained = any(not it.startswith(NOT_APPLIED) for it in report.notes)
            if is_long and not (report.chunks or is_explained or call.source.is_wrapped):
                causes.append(NO_CHUNKS)
        for cause in causes:
            _warn_once(self._model, cause)


def _warn_once(model: str, cause: str) -> None:
    """Warn once for each model and cause. Causes that differ only in their figures are one."""
    key = model, re.sub(r"\d+", "", cause)
    level = logging.DEBUG if _warned.get(key) else logging.WARNING
    _warned.put(key, True)
    logger.log(level, "%s: %s", model, printable(cause))
