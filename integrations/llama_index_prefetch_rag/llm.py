"""The engine as a LlamaIndex LLM."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    CompletionResponse,
    CompletionResponseAsyncGen,
    CompletionResponseGen,
    LLMMetadata,
)
from llama_index.core.llms import LLM
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from pydantic import ConfigDict

from llama_index_prefetch_rag.retriever import as_chunk, as_source
from prefetch_rag import ContextWindowError, PrefetchRagError
from prefetch_rag.answer import Answer
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine import Source
from prefetch_rag.errors import describe
from prefetch_rag.host import REPORT_KEY, EngineHost
from prefetch_rag.model.prompt import Message


class PredictivePrefetchLLM(EngineHost, LLM):
    """A local Hugging Face chat model that reuses stored KV and looks things up as it writes."""

    model_config = ConfigDict(extra="forbid")

    def _as_source(self, retriever: Any) -> Source:
        return as_source(retriever)

    def _as_chunk(self, document: Any) -> Chunk:
        return as_chunk(document)

    @classmethod
    def class_name(cls) -> str:
        return "PredictivePrefetchLLM"

    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(
            context_window=self._engine.runtime.window,
            num_output=self.max_new_tokens,
            is_chat_model=True,
            model_name=self._engine.name,
        )

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return _whole(self._complete(prompt, formatted, kwargs))

    @llm_completion_callback()
    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        return await _awhole(self._complete(prompt, formatted, kwargs))

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseGen:
        return _stream(self._complete(prompt, formatted, kwargs))

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseAsyncGen:
        return _astream(self._complete(prompt, formatted, kwargs))

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return _as_chat(_whole(self._chat(messages, kwargs)))

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return _as_chat(await _awhole(self._chat(messages, kwargs)))

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        responses = _stream(self._chat(messages, kwargs))
        return (_as_chat(response) for response in responses)

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        responses = _astream(self._chat(messages, kwargs))
        return (_as_chat(response) async for response in responses)

    def _complete(self, prompt: str, formatted: bool, options: dict[str, Any]) -> Answer:
        request = prompt if formatted else [Message("user", prompt)]
        return self._answer(request, options.pop("stop", None), options)

    def _chat(self, messages: Sequence[ChatMessage], options: dict[str, Any]) -> Answer:
        request = [_as_message(message) for message in messages]
        return self._answer(request, options.pop("stop", None), options)


def _as_message(message: ChatMessage) -> Message:
    if other := {block.block_type for block in message.blocks} - {"text", "thinking"}:
        raise PrefetchRagError(f"this model reads only text, not {', '.join(sorted(other))}")
    return Message(message.role.value, message.content or "")


def _as_chat(response: CompletionResponse) -> ChatResponse:
    extras = response.additional_kwargs
    message = ChatMessage(role="assistant", content=response.text)
    return ChatResponse(message=message, delta=response.delta, additional_kwargs=extras)


def _whole(answer: Answer) -> CompletionResponse:
    with _llama_index_errors():
        return _last("".join(answer.stream()), answer, delta=None)


async def _awhole(answer: Answer) -> CompletionResponse:
    with _llama_index_errors():
        return _last("".join([piece async for piece in answer.astream()]), answer, delta=None)


def _stream(answer: Answer) -> CompletionResponseGen:
    text = ""
    with _llama_index_errors(), closing(answer.stream()) as pieces:
        for piece in pieces:
            yield CompletionResponse(text=(text := text + piece), delta=piece)
    yield _last(text, answer, delta="")


async def _astream(answer: Answer) -> CompletionResponseAsyncGen:
    text = ""
    with _llama_index_errors():
        async with aclosing(answer.astream()) as pieces:
            async for piece in pieces:
                yield CompletionResponse(text=(text := text + piece), delta=piece)
    yield _last(text, answer, delta="")


def _last(text: str, answer: Answer, delta: str | None) -> CompletionResponse:
    report = {REPORT_KEY: answer.report.model_dump()}
    return CompletionResponse(text=text, delta=delta, additional_kwargs=report)


@contextmanager
def _llama_index_errors() -> Iterator[None]:
    try:
        yield
    except ContextWindowError as error:
        advice = "LlamaIndex packs prompts by `Settings.tokenizer`, so set that to this model's"
        raise ContextWindowError(f"{error}. {advice}") from None
    except (ValueError, TypeError) as error:  # a synthesizer would answer "Empty Response"
        raise PrefetchRagError(describe(error)) from error
