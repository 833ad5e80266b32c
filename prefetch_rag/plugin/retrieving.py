"""Both frameworks' `AsyncPrefetchRetriever` classes keep their state in a `RetrieverState`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import PrefetchConfig
from prefetch_rag.prefetch.ahead import LookAhead
from prefetch_rag.prefetch.fetch import IS_FETCHING
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals

# Under these names, the frameworks' wrappers hold the retrievers that they call.
_HOLDERS = (
    "bound",
    "runnable",
    "default",
    "first",
    "base_retriever",
    "retriever",
    "_retriever",
    "retrievers",
    "_retrievers",
    "fallbacks",
)


@dataclass
class RetrieverState:
    """A retriever shares this state with the LLMs that it was given to."""

    retrieved: RecentRetrievals = field(default_factory=RecentRetrievals)
    ahead: LookAhead = field(default_factory=LookAhead)
    is_asked_to_look_ahead: bool = False
    argument_names: set[str] = field(default_factory=set)
    """Calls have passed arguments of these names, so a query without them may miss a filter."""

    def serve(self, config: PrefetchConfig) -> None:
        """Take note of an LLM that has been given this retriever."""
        if config.looks_ahead:
            self.ahead.config, self.is_asked_to_look_ahead = config, True

    def note_arguments(self, arguments: dict[str, Any]) -> None:
        if not IS_FETCHING.get():
            self.argument_names.update(arguments)

    def looks_ahead(self, setting: bool | None) -> bool:
        """Say whether this call is to look ahead. A call that is itself a fetch never does."""
        is_on = self.is_asked_to_look_ahead if setting is None else setting
        return is_on and not IS_FETCHING.get()

    def announce(self, query: str, chunks: list[Chunk], began_ns: int) -> None:
        """Tell the LLMs of chunks that are on their way to a prompt, so that their KV loads."""
        if not IS_FETCHING.get():
            self.retrieved.record(query, chunks, began_ns)


def states_within(retriever: Any, depth: int = 8) -> Iterator[RetrieverState]:
    """Yield the state of each `AsyncPrefetchRetriever` that a retriever is, or is built around."""
    own = getattr(retriever, "__dict__", {})
    if isinstance(state := own.get("state"), RetrieverState):
        yield state
    elif depth:
        for held in filter(None, map(own.get, _HOLDERS)):
            for each in held if isinstance(held, list | tuple) else [held]:
                yield from states_within(each, depth - 1)
