"""Adding the nodes that join an answer to its response's `source_nodes`.

An engine fixes that list before its LLM runs, and passes the LLM no way back to it. Its spans do:
a handler sees each response, and which LLM calls were made for it.
"""

import threading
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from typing import Any

from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.response_synthesizers import BaseSynthesizer
from llama_index.core.schema import NodeWithScore

from prefetch_rag.plugin.base import PluginBase

_current: ContextVar["Sources | None"] = ContextVar("sources", default=None)
_lock = threading.RLock()


class Sources:
    """The nodes that joined within one span. They count for the spans around it too."""

    def __init__(self, span_id: str) -> None:
        self.span_id = span_id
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


class _Watcher(NullSpanHandler):
    def span_enter(
        self, id_: str, bound_args: Any, instance: Any = None, *_: Any, **__: Any
    ) -> None:
        if isinstance(instance, BaseSynthesizer | BaseChatEngine):
            llm = getattr(instance, "_llm", None)
            if isinstance(getattr(llm, "llm", llm), PluginBase):  # a StructuredLLM wraps one
                _current.set(Sources(id_))

    def span_exit(
        self, id_: str, bound_args: Any, instance: Any = None, result: Any = None, **_: Any
    ) -> None:
        if (sources := _leave(id_)) and hasattr(result, "source_nodes"):
            sources.attach(result)

    def span_drop(self, id_: str, *_: Any, **__: Any) -> None:
        _leave(id_)


def _leave(span_id: str) -> Sources | None:
    if not (sources := _current.get()) or sources.span_id != span_id:
        return None
    _current.set(sources.outer)
    return sources


def watch_responses() -> None:
    """Responses of engines on other LLMs are left alone."""
    root = get_dispatcher()
    with _lock:
        if not any(isinstance(each, _Watcher) for each in root.span_handlers):
            root.add_span_handler(_Watcher())
