"""Seeing what unwrapped retrievers return, through LlamaIndex's instrumentation."""

from functools import cache
from typing import Any

from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events import BaseEvent
from llama_index.core.instrumentation.events.retrieval import RetrievalEndEvent

from llama_index_prefetch_rag.retriever import as_chunk
from prefetch_rag.plugin.overhearing import is_heard, overhear


class _Handler(BaseEventHandler):
    def handle(self, event: BaseEvent, **_: Any) -> None:
        if isinstance(event, RetrievalEndEvent) and is_heard():
            overhear(map(as_chunk, event.nodes))


@cache
def watch_retrievers() -> None:
    get_dispatcher().add_event_handler(_Handler())
