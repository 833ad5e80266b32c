"""The framework's tree of runs or spans shows which retrievals led to an LLM call.

The question's text cannot serve for this, because two tenants may ask the same thing at once.
"""

import contextvars
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from prefetch_rag.chunk import Chunk
from prefetch_rag.reporting.report import RetrievalReport
from prefetch_rag.util.lru import Lru

# These bound the memory of runs that never end, and of those that retrieve for ever.
MAX_RUNS, MAX_RETRIEVALS_OF_A_RUN = 20_000, 32
# These context variables differ from run to run, and hold no rule.
_FRAMEWORKS_VARIABLES = {
    "child_runnable_config",
    "active_span_id",
    "stack_trace",
    "trace_ids",
    "sources",
}


@dataclass
class Retrieval:
    """A retrieval is one call that a pipeline made to a retriever, with the calls inside it."""

    run: Hashable
    retriever: Any = None
    """This stays `None` where the framework does not show the call's retriever and arguments."""
    request: Any = None
    """These are the call's arguments, in the framework's own form."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """These are the arguments that may restrict what the call returns."""
    is_async: bool = False
    is_nested: bool = False
    """The retriever that showed itself is inside another, which the pipeline called."""
    context: contextvars.Context | None = None
    chunks: list[Chunk] = field(default_factory=list)
    fetches: list[RetrievalReport] = field(default_factory=list)
    """These fetches were made to look ahead."""

    def show(
        self,
        retriever: Any,
        request: Any,
        arguments: dict[str, Any],
        is_async: bool,
        context: contextvars.Context,
    ) -> None:
        """Record how the call was made, so that it can be made again with another query."""
        self.retriever, self.request, self.arguments = retriever, request, arguments
        self.is_async, self.context = is_async, context

    def is_made_like(self, other: "Retrieval") -> bool:
        return (self.arguments, self._variables()) == (other.arguments, other._variables())

    def _variables(self) -> dict[contextvars.ContextVar[Any], Any]:
        variables = (self.context or {}).items()
        return {it: value for it, value in variables if it.name not in _FRAMEWORKS_VARIABLES}


@dataclass
class _Run:
    parent: "_Run | None"
    within: Retrieval | None
    retrievals: deque[Retrieval] = field(
        default_factory=lambda: deque(maxlen=MAX_RETRIEVALS_OF_A_RUN)
    )

    def outwards(self) -> Iterator["_Run"]:
        run: _Run | None = self
        while run:
            yield run
            run = run.parent


class RunTree:
    """This holds the runs that are open now, each with the retrievals that ended inside it."""

    def __init__(self) -> None:
        self._runs: Lru[Hashable, _Run] = Lru(MAX_RUNS)

    def start(self, id: Hashable, parent_id: Hashable, retrieval: Retrieval | None = None) -> None:
        parent = self._runs.get(parent_id)
        self._runs.put(id, _Run(parent, (parent and parent.within) or retrieval))

    def retrieval_around(self, id: Hashable) -> Retrieval | None:
        """Return the outermost retrieval that this run is, or is a part of."""
        run = self._runs.get(id)
        return run.within if run else None

    def end(self, id: Hashable, chunks: list[Chunk] | None = None) -> None:
        """Close a run. For a retrieval that succeeded, pass the chunks that it returned."""
        run = self._runs.get(id)
        self._runs.discard(id)
        if run and run.within and run.within.run == id and chunks is not None:
            run.within.chunks = chunks
            for each in run.outwards():
                each.retrievals.append(run.within)

    def leading_to(self, id: Hashable) -> list[Retrieval]:
        """Return the retrievals of the smallest run around this one that has any."""
        if not (run := self._runs.get(id)) or run.within:
            return []
        return next((list(each.retrievals) for each in run.outwards() if each.retrievals), [])
