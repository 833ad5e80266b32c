"""Seeing what unwrapped retrievers return, through LangChain's hook for global handlers."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.tracers.context import register_configure_hook

from langchain_prefetch_rag.retriever import as_chunk
from prefetch_rag.plugin.overhearing import is_heard, overhear


class _Handler(BaseCallbackHandler):
    # Not `run_inline`: with any inline handler, LangChain's async LLM runs skip the others' start.
    ignore_llm = ignore_chat_model = ignore_chain = ignore_agent = ignore_custom_event = True

    def on_retriever_end(self, documents: Sequence[Document], **_: Any) -> None:
        if is_heard():
            overhear(as_chunk(it) for it in documents if isinstance(it, Document))


@cache
def watch_retrievers() -> None:
    # As the default, so that every thread and task has it.
    handler: ContextVar[Any] = ContextVar("prefetch_rag", default=_Handler())  # noqa: B039
    register_configure_hook(handler, inheritable=False)
