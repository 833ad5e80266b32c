"""What the chat model and the text model share."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.vectorstores import InMemoryVectorStore, VectorStore

from langchain_prefetch_rag.notices import Listeners
from langchain_prefetch_rag.overhearing import watch_retrievers
from langchain_prefetch_rag.retriever import as_chunk, as_source
from prefetch_rag import ContextWindowError, Report
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.request import Source
from prefetch_rag.plugin.base import REPORT_KEY, PluginBase
from prefetch_rag.scheduling.events import Called, Notice, Reasoning

JOINED_KEY = "joined_documents"

Piece = str | Reasoning | Called


class _WindowError(ContextWindowError, ContextOverflowError):
    """Caught by code that is written against either package."""


class LangChainHost(PluginBase):
    def _as_source(self, retriever: Any) -> Source:
        return as_source(retriever)

    def _overhear_retrievers(self) -> None:
        watch_retrievers()

    def _as_chunk(self, document: Any) -> Chunk:
        return as_chunk(document)

    def _contents(self, holder: Any) -> Any:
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


def overrides_of(stop: list[str] | None, options: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with those that the stock classes nest."""
    overrides = {**options.get("pipeline_kwargs", {}), **options}
    for name in ("pipeline_kwargs", "stream"):  # by now, LangChain has chosen whether to stream
        overrides.pop(name, None)
    for name, ours in (("skip_prompt", True), ("return_full_text", False)):
        if overrides.get(name) is ours:
            del overrides[name]
    return overrides if stop is None else overrides | {"stop": stop}


def pieces_of(answer: Answer, listeners: Listeners | None) -> Generator[Piece, None, None]:
    with _langchain_errors(), closing(answer.events()) as events:
        for event in events:
            if not isinstance(event, Notice):
                yield event
            elif listeners:
                listeners.tell(event)


async def apieces_of(answer: Answer, listeners: Listeners | None) -> AsyncGenerator[Piece, None]:
    with _langchain_errors():
        async with aclosing(answer.aevents()) as events:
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
