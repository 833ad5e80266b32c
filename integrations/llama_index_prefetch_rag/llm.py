"""`PredictivePrefetchLLM` offers the engine to LlamaIndex as an LLM."""

import re
from collections.abc import Sequence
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
from llama_index.core.indices.vector_store import VectorStoreIndex
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection, default_completion_to_prompt
from llama_index.core.prompts import PromptTemplate
from llama_index.core.retrievers import AutoMergingRetriever
from llama_index.core.tools import BaseTool
from llama_index.core.types import PydanticProgramMode
from llama_index.core.vector_stores.types import BasePydanticVectorStore
from pydantic import ConfigDict, Field, field_validator

from llama_index_prefetch_rag.messages import as_message, selections_in
from llama_index_prefetch_rag.nodes import as_chunk
from llama_index_prefetch_rag.responses import Responses
from llama_index_prefetch_rag.sources import current_lead, watch_spans
from llama_index_prefetch_rag.ways import as_given, way_through
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.request import Way
from prefetch_rag.model.text.chat import Chat, Message, render
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import Shape
from prefetch_rag.plugin.base import PluginBase
from prefetch_rag.plugin.collection import is_collection
from prefetch_rag.plugin.runs import Retrieval
from prefetch_rag.plugin.ways import Given, Lead

_SCHEMA = "json_schema"
_CALLS = re.compile("(?:chat|complete|predict|stream|prompt|messages)$")


class _ByTemplate:
    """This default `messages_to_prompt` writes messages by the model's chat template."""

    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        self._template_kwargs = template_kwargs
        self._tokenizer = tokenizer

    def __call__(self, messages: Sequence[ChatMessage]) -> str:
        turns = list(map(as_message, messages))
        return render(self._tokenizer, Chat(turns, template_kwargs=self._template_kwargs))


class PredictivePrefetchLLM(PluginBase, FunctionCallingLLM):
    """This local Hugging Face chat model reuses the stored KV of its prompt's chunks.

    Use it in place of `HuggingFaceLLM`, and give it the `AsyncPrefetchRetriever` of your engine.
    Its arguments are listed in `docs/reference.md`.

    Example:
        retriever = AsyncPrefetchRetriever(index.as_retriever())
        llm = PredictivePrefetchLLM(model="HuggingFaceTB/SmolLM3-3B", retriever=retriever)
        llm.prebuild(index)
    """

    model_config = ConfigDict(extra="forbid")

    context_window: int | None = Field(default=None, gt=0)
    """This makes LlamaIndex pack its prompts for a smaller window than the model's."""
    is_chat_model: bool | None = None
    """It is a chat model by default, unless you say how to write a completion's prompt."""
    pydantic_program_mode: PydanticProgramMode = PydanticProgramMode.LLM
    """A grammar holds the answer to its schema, with no tool call around it."""

    @field_validator("query_wrapper_prompt", mode="before")
    @classmethod
    def _as_template(cls, wrapper: Any) -> Any:
        return PromptTemplate(wrapper) if isinstance(wrapper, str) else wrapper

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.messages_to_prompt in (None, generic_layout):
            self.messages_to_prompt = _ByTemplate(
                self._engine.tokenizer, self.chat_template_kwargs or {}
            )

    def _as_given(self, retriever: Any) -> Given:
        return as_given(retriever)

    def _way_through(self, retrieval: Retrieval | None) -> Way:
        return way_through(self.retriever, retrieval)

    def _watch_the_framework(self) -> None:
        watch_spans()

    def _as_chunk(self, document: Any) -> Chunk:
        return as_chunk(document)

    def _contents(self, holder: Any) -> Any:
        if isinstance(inner := getattr(holder, "retriever", holder), AutoMergingRetriever):
            return list(inner._storage_context.docstore.docs.values())
        store = getattr(holder, "vector_store", holder)
        if isinstance(store, BasePydanticVectorStore) and store.stores_text:
            return store.client if is_collection(store.client) else store
        if isinstance(holder, VectorStoreIndex):  # `delete_ref_doc` leaves nodes in the docstore
            return holder.docstore.get_nodes(list(holder.index_struct.nodes_dict.values()))
        return list(holder.docstore.docs.values()) if isinstance(holder, BaseIndex) else holder

    def tokenize(self, text: str) -> list[int]:
        """Return a text's token ids.

        Set `Settings.tokenizer` to this to count as the model does.
        """
        return self._engine.token_ids(text)

    @classmethod
    def class_name(cls) -> str:
        return "PredictivePrefetchLLM"

    @property
    def metadata(self) -> LLMMetadata:
        window = self._engine.window
        has_own_prompt = bool(self.query_wrapper_prompt) or self.completion_to_prompt not in (
            None,
            default_completion_to_prompt,
        )
        return LLMMetadata(
            context_window=min(self.context_window or window, window),
            num_output=self.max_new_tokens,
            is_chat_model=not has_own_prompt if self.is_chat_model is None else self.is_chat_model,
            is_function_calling_model=True,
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
        return (responses := self._chat(messages, kwargs)).as_chat(responses.whole())

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return (responses := self._chat(messages, kwargs)).as_chat(await responses.awhole())

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        responses = self._chat(messages, kwargs)
        return (responses.as_chat(each) for each in responses.stream())

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        responses = self._chat(messages, kwargs)
        return (responses.as_chat(each) async for each in responses.astream())

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        asked = ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg
        return {
            "messages": [*(chat_history or ()), *([asked] if asked else [])],
            "tools": [each.metadata.to_openai_tool(skip_length_check=True) for each in tools],
            "tool_choice": "required" if tool_required and tools else None,
            "parallel_tool_calls": allow_parallel_tool_calls,
            **kwargs,
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        if not (selections := selections_in(response.message)) and error_on_no_tool_call:
            raise ValueError("the answer holds no tool call")  # LlamaIndex expects a ValueError.
        return selections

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
        messages = [ChatMessage(content=prompt)]
        if self.metadata.is_chat_model:
            return self._chat(self._extend_messages(messages), options)
        return self._respond(Chat([Message("user", prompt)], layout=self._as_completion), options)

    def _as_completion(self, turns: Sequence[Message]) -> str:
        text = self._extend_prompt(turns[0].content)
        return self.completion_to_prompt(text) if self.completion_to_prompt else text

    def _chat(self, messages: Sequence[ChatMessage], options: dict[str, Any]) -> Responses:
        layout = None if isinstance(self.messages_to_prompt, _ByTemplate) else self._as_users_chat
        return self._respond(Chat(list(map(as_message, messages)), layout=layout), options)

    def _as_users_chat(self, turns: Sequence[Message]) -> str:
        assert self.messages_to_prompt
        return self.messages_to_prompt([ChatMessage(it.content, role=it.role) for it in turns])

    def _lead(self) -> Lead:
        """Return how this call came about, and whether the context reaches the model as it is.

        A prompt writer of the user's own, or a subclass's method, may redact the context.
        """
        kinds = set(type(self).__mro__).difference(PredictivePrefetchLLM.__mro__)
        is_overridden = any(_CALLS.search(name) for kind in kinds for name in vars(kind))
        has_own_writer = not isinstance(self.messages_to_prompt, _ByTemplate) or (
            self.completion_to_prompt not in (None, default_completion_to_prompt)
        )
        lead = current_lead()
        return lead._replace(is_whole=False) if is_overridden or has_own_writer else lead

    def _respond(self, request: Request, options: dict[str, Any]) -> Responses:
        overrides = {name: value for name, value in options.items() if name != _SCHEMA}
        if isinstance(request, Chat) and (options.get("tools") or not options.get(_SCHEMA)):
            return Responses(self._chat_answer(request, overrides, self._lead()))
        shape = Shape(schema=options.get(_SCHEMA))
        return Responses(self._answer(request, overrides, self._lead(), shape))


def _with_schema(output_cls: Any, options: dict[str, Any] | None) -> dict[str, Any]:
    return {**(options or {}), _SCHEMA: output_cls.model_json_schema()}
