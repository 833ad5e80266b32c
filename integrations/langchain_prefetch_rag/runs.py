"""A global LangChain handler follows every run.

The handler ties an LLM call to its retrieval, and sees what unwrapped retrievers return.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.tracers.context import register_configure_hook

from langchain_prefetch_rag.documents import as_chunk
from prefetch_rag.plugin.overhearing import is_heard, overhear
from prefetch_rag.plugin.runs import Retrieval, RunTree
from prefetch_rag.prefetch.fetch import IS_FETCHING

RUNS = RunTree()


class _Handler(BaseCallbackHandler):
    # This must not set `run_inline`. With any inline handler, LangChain's async LLM runs never tell
    # the other handlers of their start.
    ignore_llm = ignore_chat_model = ignore_custom_event = True

    def _start(self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **__: Any) -> None:
        RUNS.start(run_id, parent_run_id)

    def _end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        RUNS.end(run_id)

    on_chain_start = on_tool_start = _start
    on_chain_end = on_chain_error = on_tool_end = on_tool_error = on_retriever_error = _end

    def on_retriever_start(
        self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **__: Any
    ) -> None:
        if not IS_FETCHING.get():
            RUNS.start(run_id, parent_run_id, Retrieval(run_id))

    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **_: Any) -> None:
        # We must not use up an iterator.
        listed = documents if isinstance(documents, Sequence) else ()
        chunks = [as_chunk(each) for each in listed if isinstance(each, Document)]
        RUNS.end(run_id, chunks)
        if is_heard():
            overhear(chunks)


@cache
def watch_runs() -> None:
    # The handler is the variable's default, so that every thread and task has it.
    handler: ContextVar[Any] = ContextVar("prefetch_rag", default=_Handler())  # noqa: B039
    register_configure_hook(handler, inheritable=True)
