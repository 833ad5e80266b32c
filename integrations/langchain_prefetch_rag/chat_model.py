"""The engine as a LangChain chat model."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from pydantic import ConfigDict

from langchain_prefetch_rag.retriever import as_chunk, as_source
from prefetch_rag import ContextWindowError, PrefetchRagError, Report
from prefetch_rag.answer import Answer
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine import Source
from prefetch_rag.host import REPORT_KEY, EngineHost
from prefetch_rag.model.prompt import Message


class _WindowError(ContextWindowError, ContextOverflowError):
    """Caught by code that is written against either package."""


class PredictivePrefetchLLM(EngineHost, BaseChatModel):
    """A local Hugging Face chat model that reuses stored KV and looks things up as it writes."""

    model_config = ConfigDict(extra="forbid")

    def _as_source(self, retriever: Any) -> Source:
        return as_source(retriever)

    def _as_chunk(self, document: Any) -> Chunk:
        return as_chunk(document)

    @property
    def _llm_type(self) -> str:
        return "prefetch-rag"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return self._description()

    def get_token_ids(self, text: str) -> list[int]:
        return self._engine.writer.encode_text(text)[0]

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return generate_from_stream(self._stream(messages, stop, run_manager, **kwargs))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await agenerate_from_stream(self._astream(messages, stop, run_manager, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        answer = self._chat(messages, stop, kwargs)
        with _langchain_errors(), closing(answer.stream()) as pieces:
            for piece in pieces:
                chunk = ChatGenerationChunk(message=AIMessageChunk(content=piece))
                if run_manager:
                    run_manager.on_llm_new_token(piece, chunk=chunk)
                yield chunk
        yield self._last_chunk(answer.report)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        answer = self._chat(messages, stop, kwargs)
        with _langchain_errors():
            async with aclosing(answer.astream()) as pieces:
                async for piece in pieces:
                    chunk = ChatGenerationChunk(message=AIMessageChunk(content=piece))
                    if run_manager:
                        await run_manager.on_llm_new_token(piece, chunk=chunk)
                    yield chunk
        yield self._last_chunk(answer.report)

    def _chat(
        self, messages: list[BaseMessage], stop: list[str] | None, options: dict[str, Any]
    ) -> Answer:
        options.pop("stream", None)  # LangChain's own: it has chosen the method by now
        return self._answer([_as_message(message) for message in messages], stop, options)

    def _last_chunk(self, report: Report) -> ChatGenerationChunk:
        message = AIMessageChunk(
            content="",
            chunk_position="last",
            response_metadata={
                "model_name": self._engine.name,
                "finish_reason": report.finish_reason,
                REPORT_KEY: report.model_dump(),
            },
            usage_metadata={
                "input_tokens": report.prompt_tokens,
                "output_tokens": report.output_tokens,
                "total_tokens": report.prompt_tokens + report.output_tokens,
                "input_token_details": {"cache_read": report.reused_tokens},
            },
        )
        return ChatGenerationChunk(message=message)


def _as_message(message: BaseMessage) -> Message:
    if other := {block["type"] for block in message.content_blocks} - {"text", "reasoning"}:
        raise PrefetchRagError(f"this model reads only text, not {', '.join(sorted(other))}")
    return Message(convert_to_openai_messages([message])[0]["role"], str(message.text))


@contextmanager
def _langchain_errors() -> Iterator[None]:
    try:
        yield
    except ContextWindowError as error:
        raise _WindowError(str(error)) from None
