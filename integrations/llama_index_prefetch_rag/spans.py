"""A handler follows LlamaIndex's spans through its instrumentation.

The handler ties an LLM call to its retrieval, and sees what unwrapped retrievers return.
"""

from contextvars import copy_context
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.instrumentation.span import active_span_id
from llama_index.core.instrumentation.span_handlers import NullSpanHandler

from llama_index_prefetch_rag.nodes import arguments_of, as_bundle, as_chunk
from prefetch_rag.plugin.overhearing import is_heard, overhear
from prefetch_rag.plugin.runs import Retrieval, RunTree
from prefetch_rag.prefetch.fetch import IS_FETCHING

_SPANS = RunTree()


class Follower(NullSpanHandler):
    def span_enter(
        self,
        id_: str,
        bound_args: Any,
        instance: Any = None,
        parent_id: str | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        retrieval = None
        if _is_retrieval(id_, instance):
            retrieval, bundle = Retrieval(id_), as_bundle(first_argument(bound_args))
            is_async = method_of(id_) == "aretrieve"
            retrieval.show(instance, bundle, arguments_of(bundle), is_async, copy_context())
        _SPANS.start(id_, parent_id, retrieval)

    def span_exit(
        self, id_: str, bound_args: Any, instance: Any = None, result: Any = None, **_: Any
    ) -> None:
        chunks = list(map(as_chunk, result)) if _is_retrieval(id_, instance) else None
        _SPANS.end(id_, chunks)
        if chunks and is_heard():
            overhear(chunks)

    def span_drop(self, id_: str, *_: Any, **__: Any) -> None:
        _SPANS.end(id_)


def _is_retrieval(span_id: str, instance: Any) -> bool:
    is_public = method_of(span_id) in ("retrieve", "aretrieve")
    return isinstance(instance, BaseRetriever) and is_public and not IS_FETCHING.get()


def method_of(span_id: str) -> str:
    """Return the method's name from a span's id, which has the form `Class.method-uuid`."""
    return span_id.partition("-")[0].rpartition(".")[2]


def first_argument(bound_args: Any) -> Any:
    return next(iter(bound_args.arguments.values()), None)


def current_retrieval() -> Retrieval | None:
    return _SPANS.retrieval_around(active_span_id.get())


def retrievals_before() -> list[Retrieval]:
    """Return the retrievals that led to the current span."""
    return _SPANS.leading_to(active_span_id.get())
