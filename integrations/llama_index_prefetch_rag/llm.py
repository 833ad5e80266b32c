"""The engine as a LlamaIndex LLM."""

from collections.abc import Callable, Sequence
from typing import Any

from llama_index.core.base.llms.generic_utils import messages_to_prompt as generic_layout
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
from llama_index.core.indices.base import BaseIndex
from llama_index.core.llms import LLM
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.llm import default_completion_to_prompt
from llama_index.core.vector_stores.types import BasePydanticVectorStore
from pydantic import ConfigDict, Field

from llama_index_prefetch_rag.responses import Responses, as_chat
from llama_index_prefetch_rag.retriever import as_chunk, as_source
from llama_index_prefetch_rag.sources import watch_responses
from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.collection import is_collection
from prefetch_rag.engine import Source
from prefetch_rag.host import EngineHost
from prefetch_rag.model.chat import Chat, Message
from prefetch_rag.model.grammar import json_grammar
from prefetch_rag.model.prompt import Request

_SCHEMA = "json_schema"


class PredictivePrefetchLLM(EngineHost, LLM):
    """A local Hugging Face chat model that reuses stored KV and looks things up as it writes."""

    model_config = ConfigDict(extra="forbid")

    context_window: int | None = Field(default=None, gt=0)
    """Makes LlamaIndex pack its prompts for a smaller window than the model's."""
    is_chat_model: bool = True
    """`False` makes engines use their plain-text templates, as `HuggingFaceLLM` does."""

    def _as_source(self, retriever: Any) -> Source:
        watch_responses()
        return as_source(retriever)

    def _as_chunk(self, document: Any) -> Chunk:
        return as_chunk(document)

    def _contents(self, holder: Any) -> Any:
        store = getattr(holder, "vector_store", holder)
        if isinstance(store, BasePydanticVectorStore) and store.stores_text:
            return store.client if is_collection(store.client) else store
        return list(holder.docstore.docs.values()) if isinstance(holder, BaseIndex) else holder

    def tokenize(self, text: str) -> list[int]:
        """For `Settings.tokenizer`, so that LlamaIndex counts tokens as the model does."""
        return self._engine.writer.encode_text(text)[0]

    @classmethod
    def class_name(cls) -> str:
        return "PredictivePrefetchLLM"

    @property
    def metadata(self) -> LLMMetadata:
        window = self._engine.runtime.window
        return LLMMetadata(
            context_window=min(self.context_window or window, window),
            num_output=self.max_new_tokens,
            is_chat_model=self.is_chat_model,
            model_name=self._engine.name,
        )

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return self._complete(prompt, formatted, kwargs).whole()

    @llm_completion_callback()
    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        return await self._complete(prompt, formatted, kwargs).awhole()

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseGen:
        return self._complete(prompt, formatted, kwargs).stream()

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseAsyncGen:
        return self._complete(prompt, formatted, kwargs).astream()

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return as_chat(self._chat(messages, kwargs).whole())

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return as_chat(await self._chat(messages, kwargs).awhole())

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        responses = self._chat(messages, kwargs).stream()
        return (as_chat(response) for response in responses)

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        responses = self._chat(messages, kwargs).astream()
        return (as_chat(response) async for response in responses)

    def structured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        options = _with_schema(output_cls, llm_kwargs)
        return super().structured_predict(output_cls, prompt, options, **prompt_args)

    async def astructured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        options = _with_schema(output_cls, llm_kwargs)
        return await super().astructured_predict(output_cls, prompt, options, **prompt_args)

    def stream_structured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        options = _with_schema(output_cls, llm_kwargs)
        return super().stream_structured_predict(output_cls, prompt, options, **prompt_args)

    async def astream_structured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        options = _with_schema(output_cls, llm_kwargs)
        return await super().astream_structured_predict(output_cls, prompt, options, **prompt_args)

    def _complete(self, prompt: str, formatted: bool, options: dict[str, Any]) -> Responses:
        if formatted:
            return self._respond(prompt, options)
        if self.query_wrapper_prompt:
            prompt = self.query_wrapper_prompt.format(query_str=prompt)
        messages = [ChatMessage(content=prompt)]
        return self._chat(self._extend_messages(messages), options, is_completion=True)

    def _chat(
        self, messages: Sequence[ChatMessage], options: dict[str, Any], is_completion: bool = False
    ) -> Responses:
        turns = [_as_message(message) for message in messages]
        return self._respond(Chat(turns, layout=self._layout(is_completion)), options)

    def _layout(self, is_completion: bool) -> Callable[[Sequence[Message]], str] | None:
        """The user's own way to write a prompt, where they gave one."""
        of_text: Any = self.completion_to_prompt
        of_messages: Any = self.messages_to_prompt
        has_own_messages = of_messages not in (None, generic_layout)
        if of_text not in (None, default_completion_to_prompt) and (
            is_completion or not has_own_messages
        ):
            return lambda turns: of_text("\n\n".join(each.content for each in turns))
        if has_own_messages:
            return lambda turns: of_messages(
                [ChatMessage(role=each.role, content=each.content) for each in turns]
            )
        return None

    def _respond(self, request: Request, options: dict[str, Any]) -> Responses:
        overrides = {name: value for name, value in options.items() if name != _SCHEMA}
        grammar = json_grammar(options[_SCHEMA]) if options.get(_SCHEMA) else None
        return Responses(self._answer(request, overrides, grammar))


def _with_schema(output_cls: Any, options: dict[str, Any] | None) -> dict[str, Any]:
    return {**(options or {}), _SCHEMA: output_cls.model_json_schema()}


def _as_message(message: ChatMessage) -> Message:
    if other := {block.block_type for block in message.blocks} - {"text", "thinking"}:
        raise PrefetchRagError(f"this model reads only text, not {', '.join(sorted(other))}")
    return Message(message.role.value, message.content or "")
