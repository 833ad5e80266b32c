"""The engine's answer is translated into LlamaIndex's responses and events."""

from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.events import BaseEvent

from llama_index_prefetch_rag.sources import Sources
from prefetch_rag import ContextWindowError, PrefetchRagError
from prefetch_rag.engine.answer import Answer, Event
from prefetch_rag.errors import describe
from prefetch_rag.model.text.chat import new_call_id
from prefetch_rag.plugin.base import REPORT_KEY
from prefetch_rag.scheduling.events import Called, Reasoning

dispatcher = get_dispatcher(__name__)


class PrefetchEvent(BaseEvent):
    """This event says that a fetch began, that nodes joined the prompt, or that a chunk missed."""

    kind: str
    data: dict[str, Any]

    @classmethod
    def class_name(cls) -> str:
        return "PrefetchEvent"


class Responses:
    """This turns an answer into responses. Make it at the call, as a stream may be read later."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._sources = Sources.current()
        self._text = self._reasoning = ""
        self._calls: list[ToolCallBlock] = []

    def whole(self) -> CompletionResponse:
        for _ in self.stream(is_whole=True):
            pass
        return self._last(delta=None)

    async def awhole(self) -> CompletionResponse:
        async for _ in self.astream(is_whole=True):
            pass
        return self._last(delta=None)

    def stream(self, is_whole: bool = False) -> Generator[CompletionResponse, None, None]:
        with _llama_index_errors(), closing(self._answer.events(is_whole)) as events:
            yield from filter(None, map(self._take, events))
        yield self._last(delta="")

    async def astream(self, is_whole: bool = False) -> AsyncGenerator[CompletionResponse, None]:
        with _llama_index_errors():
            async with aclosing(self._answer.aevents(is_whole)) as events:
                async for event in events:
                    if response := self._take(event):
                        yield response
        yield self._last(delta="")

    def as_chat(self, response: CompletionResponse) -> ChatResponse:
        """Turn the newest response into a chat response."""
        thought = [ThinkingBlock(content=self._reasoning)] if self._reasoning else []
        blocks = [*thought, TextBlock(text=response.text), *self._calls]
        return ChatResponse(
            message=ChatMessage(role="assistant", blocks=blocks),
            delta=response.delta,
            additional_kwargs=response.additional_kwargs,
            raw=response.raw,
        )

    def _take(self, event: Event) -> CompletionResponse | None:
        if isinstance(event, str):
            self._text += event
            return CompletionResponse(text=self._text, delta=event)
        if isinstance(event, Reasoning):
            self._reasoning += event.text
            extras = {"thinking_delta": event.text}
            return CompletionResponse(text=self._text, delta="", additional_kwargs=extras)
        if isinstance(event, Called):
            self._calls = [
                ToolCallBlock(tool_call_id=new_call_id(), tool_name=name, tool_kwargs=arguments)
                for name, arguments in event.calls
            ]
            return None
        if event.kind == "join" and self._sources:
            self._sources.add(event.data["documents"])
        dispatcher.event(PrefetchEvent(kind=event.kind, data=event.data))
        return None

    def _last(self, delta: str | None) -> CompletionResponse:
        report = self._answer.report
        usage = {
            "prompt_tokens": report.prompt_tokens,
            "completion_tokens": report.output_tokens,
            "total_tokens": report.prompt_tokens + report.output_tokens,
        }
        extras: dict[str, Any] = {REPORT_KEY: report.model_dump(), **usage}
        if self._reasoning:
            extras["thinking"] = self._reasoning
        return CompletionResponse(
            text=self._text, delta=delta, additional_kwargs=extras, raw={"usage": usage}
        )


@contextmanager
def _llama_index_errors() -> Iterator[None]:
    try:
        yield
    except ContextWindowError as error:
        advice = "LlamaIndex packs prompts by its own count: set Settings.tokenizer = llm.tokenize"
        raise ContextWindowError(f"{error}. {advice}") from None
    except (ValueError, TypeError) as error:  # a synthesizer would answer "Empty Response"
        raise PrefetchRagError(describe(error)) from error
