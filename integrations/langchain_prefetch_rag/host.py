"""The chat model and the text model share this base class and its helpers."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any, Self

from langchain_core.exceptions import ContextOverflowError
from langchain_core.vectorstores import InMemoryVectorStore, VectorStore

from langchain_prefetch_rag.documents import as_chunk, has_parents, parents_of
from langchain_prefetch_rag.notices import Listeners
from langchain_prefetch_rag.runs import RUNS, watch_runs
from langchain_prefetch_rag.ways import as_given, way_through
from prefetch_rag import ContextWindowError, Report
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.request import Way
from prefetch_rag.plugin.base import REPORT_KEY, PluginBase
from prefetch_rag.plugin.runs import Retrieval
from prefetch_rag.plugin.ways import Given, Lead
from prefetch_rag.scheduling.events import Called, Notice, Reasoning

JOINED_KEY = "joined_documents"

Piece = str | Reasoning | Called


class _WindowError(ContextWindowError, ContextOverflowError):
    """Both LangChain's overflow error and ours match this, so code may catch either."""


class LangChainHost(PluginBase):
    def _as_given(self, retriever: Any) -> Given:
        return as_given(retriever)

    def _way_through(self, retrieval: Retrieval | None) -> Way:
        return way_through(self.retriever, retrieval)

    def _watch_the_framework(self) -> None:
        watch_runs()

    def _for_the_cache(self, options: dict[str, Any]) -> Self:
        """Return the LLM to call, which is a copy without a cache if the answer may fetch.

        The prompt of such an answer does not say what it read, so it cannot serve as a key.
        """
        may_fetch = self._method(options).prefetch.names_the_way
        return self.model_copy(update={"cache": False}) if may_fetch else self

    def _as_chunk(self, document: Any) -> Chunk:
        return as_chunk(document)

    def _contents(self, holder: Any) -> Any:
        if has_parents(inner := getattr(holder, "retriever", holder)):
            return parents_of(inner)
        if isinstance(holder, InMemoryVectorStore):
            return holder.get_by_ids(list(holder.store))
        return getattr(holder, "_collection", holder) if isinstance(holder, VectorStore) else holder

    @property
    def _llm_type(self) -> str:
        return "prefetch-rag"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return self._description()

    def get_token_ids(self, text: str) -> list[int]:
        return self._engine.token_ids(text)

    def _metadata(self, report: Report) -> dict[str, Any]:
        return {
            "model_name": self._engine.name,
            "finish_reason": report.finish_reason,
            REPORT_KEY: report.model_dump(),
        }


def lead_of(listeners: Listeners | None) -> Lead:
    """Return the retrievals that led to a call, without a way to fetch more.

    Any function in a chain may filter, so the whole way to a prompt is never known.
    """
    return Lead(RUNS.leading_to(listeners.manager.parent_run_id) if listeners else ())


def overrides_of(stop: list[str] | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments, with those that the stock classes nest."""
    overrides = {**options.get("pipeline_kwargs", {}), **options}
    for name in ("pipeline_kwargs", "stream"):  # by now, LangChain has chosen whether to stream
        overrides.pop(name, None)
    for name, ours in (("skip_prompt", True), ("return_full_text", False)):
        if overrides.get(name) is ours:
            del overrides[name]
    return overrides if stop is None else overrides | {"stop": stop}


def pieces_of(
    answer: Answer, listeners: Listeners | None, is_whole: bool = False
) -> Generator[Piece, None, None]:
    with _langchain_errors(), closing(answer.events(is_whole)) as events:
        for event in events:
            if not isinstance(event, Notice):
                yield event
            elif listeners:
                listeners.tell(event)


async def apieces_of(
    answer: Answer, listeners: Listeners | None, is_whole: bool = False
) -> AsyncGenerator[Piece, None]:
    with _langchain_errors():
        async with aclosing(answer.aevents(is_whole)) as events:
            async for event in events:
                if not isinstance(event, Notice):
                    yield event
                elif listeners:
                    await listeners.atell(event)


@contextmanager
def _langchain_errors() -> Iterator[None]:
    try:
        yield
    except ContextWindowError as error:
        raise _WindowError(str(error)) from None
