"""Engines tell their LLM calls how they retrieved, and get new `source_nodes` back.

An engine fixes that list before its LLM runs, and passes the LLM no way back to itself. Its spans
do: a handler sees each response, and which LLM calls were made for it.
"""

import threading
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from typing import Any

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.response_synthesizers import BaseSynthesizer
from llama_index.core.schema import NodeWithScore

from llama_index_prefetch_rag.snapshots import snapshot
from llama_index_prefetch_rag.spans import Follower, method_of, retrievals_before
from llama_index_prefetch_rag.ways import way_of_engine, writes_plainly
from prefetch_rag.plugin.base import PluginBase
from prefetch_rag.plugin.ways import Lead

_current: ContextVar["Sources | None"] = ContextVar("sources", default=None)
_lock = threading.RLock()


class Sources:
    """This collects the nodes that joined within one span, and passes them to the outer spans."""

    def __init__(self, span_id: str, owner: Any) -> None:
        self.span_id = span_id
        self.owner = owner
        self.lead: Lead | None = None
        """A synthesizer's span has this, because its stream may be read after the span ends."""
        self.copied: Any = None
        """An engine's span has this snapshot of it, unless it runs code of the user's own."""
        self.outer = _current.get()
        self._nodes: list[NodeWithScore] = []
        self._response: Any = None

    @staticmethod
    def current() -> "Sources | None":
        return _current.get()

    def add(self, nodes: list[NodeWithScore]) -> None:
        with _lock:  # a chat engine reads its stream in a thread
            self._nodes += nodes
            self._show()
        if self.outer:
            self.outer.add(nodes)

    def attach(self, response: Any) -> None:
        if not hasattr(response, "source_nodes"):
            return
        with _lock:
            self._response = response
            self._show()
        # The LLM is called only once such a stream is read.
        if isinstance(response, StreamingResponse):
            response.response_gen = self._within(response.response_gen)
        elif isinstance(response, AsyncStreamingResponse):
            response.response_gen = self._awithin(response.response_gen)

    def _show(self) -> None:
        if self._nodes and self._response:
            listed = self._response.source_nodes
            known = {each.node_id for each in listed}
            new = {each.node_id: each for each in self._nodes if each.node_id not in known}
            self._response.source_nodes = [*listed, *new.values()]

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _within(self, pieces: Generator[str, None, None]) -> Generator[str, None, None]:
        with closing(pieces):
            while True:
                with self._as_current():
                    if (piece := next(pieces, None)) is None:
                        return
                yield piece

    async def _awithin(self, pieces: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        async with aclosing(pieces):
            while True:
                with self._as_current():
                    if (piece := await anext(pieces, None)) is None:
                        return
                yield piece


class _Watcher(Follower):
    """This also follows the engines and synthesizers of our LLMs, and leaves all others alone."""

    def span_enter(
        self,
        id_: str,
        bound_args: Any,
        instance: Any = None,
        parent_id: str | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        super().span_enter(id_, bound_args, instance, parent_id)
        if not _is_on_our_llm(instance):
            return
        _current.set(sources := Sources(id_, instance))
        outer, method = sources.outer, method_of(id_)
        if not isinstance(instance, BaseSynthesizer):
            sources.copied = snapshot(instance)
            return
        if outer and outer.owner is instance:
            sources.lead = outer.lead
            return
        sources.lead = Lead(retrievals_before())
        if outer and outer.span_id == parent_id and method in ("synthesize", "asynthesize"):
            is_async = method == "asynthesize"
            way = way_of_engine(outer.owner, outer.copied, bound_args.arguments, is_async)
            is_whole = outer.copied is not None and writes_plainly(instance)
            sources.lead = sources.lead._replace(way=way, is_whole=is_whole)

    def span_exit(
        self, id_: str, bound_args: Any, instance: Any = None, result: Any = None, **_: Any
    ) -> None:
        super().span_exit(id_, bound_args, instance, result)
        if (sources := _leave(id_)) and not isinstance(instance, RetrieverQueryEngine):
            sources.attach(result)

    def span_drop(self, id_: str, *_: Any, **__: Any) -> None:
        super().span_drop(id_)
        _leave(id_)


def _is_on_our_llm(instance: Any) -> bool:
    if isinstance(instance, RetrieverQueryEngine):
        instance = getattr(instance, "_response_synthesizer", None)
    if not isinstance(instance, BaseSynthesizer | BaseChatEngine):
        return False
    llm = getattr(instance, "_llm", None)
    return isinstance(getattr(llm, "llm", llm), PluginBase)  # a StructuredLLM wraps one


def current_lead() -> Lead:
    """Return what is known of how the current LLM call came about."""
    return ((sources := _current.get()) and sources.lead) or Lead(retrievals_before())


def _leave(span_id: str) -> Sources | None:
    if not (sources := _current.get()) or sources.span_id != span_id:
        return None
    _current.set(sources.outer)
    return sources


def watch_spans() -> None:
    """Install the span handler, unless that has been done."""
    root = get_dispatcher()
    with _lock:
        if not any(isinstance(each, _Watcher) for each in root.span_handlers):
            root.add_span_handler(_Watcher())
