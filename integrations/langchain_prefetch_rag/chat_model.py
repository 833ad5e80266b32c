"""The engine as a LangChain chat model."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForLLMRun,
    CallbackManagerForLLMRun,
)
from langchain_core.language_models import LangSmithParams, LanguageModelInput
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict

from langchain_prefetch_rag import structured
from langchain_prefetch_rag.host import LangChainHost, apieces_of, overrides_of, pieces_of
from langchain_prefetch_rag.messages import Reply, as_message
from langchain_prefetch_rag.notices import ListenedChatModel, Listeners
from prefetch_rag import PrefetchRagError
from prefetch_rag.engine.answer import Answer
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.grammar import json_grammar


class PredictivePrefetchLLM(LangChainHost, ListenedChatModel):
    """A local Hugging Face chat model that reuses stored KV and looks things up as it writes."""

    model_config = ConfigDict(extra="forbid")

    streaming: bool = False

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """For a model whose chat template has tools. A `tool_choice` is enforced by a grammar."""
        described = [convert_to_openai_tool(tool) for tool in tools]
        if described:
            _ = self._engine.call_format  # refuses now, and not at the first call
        structured.forced_tools(described, tool_choice)
        kwargs.pop("strict", None)
        return self.bind(tools=described, tool_choice=tool_choice, **kwargs)

    def with_structured_output(  # type: ignore[override]
        self,
        schema: Any = None,
        *,
        method: str = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
    ) -> Runnable[LanguageModelInput, Any]:
        """A grammar holds the answer to the schema, whatever the `method`."""
        if method not in structured.METHODS:
            raise PrefetchRagError(f"method must be one of {', '.join(structured.METHODS)}")
        shape = structured.json_schema_of(schema) if schema else structured.ANY_OBJECT
        llm = self.bind(
            response_format={"type": "json_object", "schema": shape},
            ls_structured_output_format={"kwargs": {"method": method}, "schema": schema or shape},
        )
        return structured.parsed(llm, schema, include_raw)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        known = {"model": self._engine.name, "max_tokens": self.max_new_tokens}
        params = super()._get_ls_params(stop or self.stop, **known | kwargs)
        params["ls_provider"] = self._llm_type
        return params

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
        answer, reply = self._chat(messages, overrides_of(stop, kwargs))
        listeners = Listeners.of(run_manager) or Listeners.current()
        with closing(pieces_of(answer, listeners)) as pieces:
            for piece in filter(None, map(reply.push, pieces)):
                chunk = ChatGenerationChunk(message=AIMessageChunk(content=piece))
                if run_manager:
                    run_manager.on_llm_new_token(piece, chunk=chunk)
                yield chunk
        yield self._last_chunk(answer, reply)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        answer, reply = self._chat(messages, overrides_of(stop, kwargs))
        listeners = Listeners.of(run_manager) or Listeners.current()
        async with aclosing(apieces_of(answer, listeners)) as pieces:
            async for written in pieces:
                if piece := reply.push(written):
                    chunk = ChatGenerationChunk(message=AIMessageChunk(content=piece))
                    if run_manager:
                        await run_manager.on_llm_new_token(piece, chunk=chunk)
                    yield chunk
        yield self._last_chunk(answer, reply)

    def _chat(self, messages: list[BaseMessage], options: dict[str, Any]) -> tuple[Answer, Reply]:
        turns, grammar = list(map(as_message, messages)), None
        tools, choice = options.pop("tools", None) or (), options.pop("tool_choice", None)
        tools = () if choice == "none" else [convert_to_openai_tool(tool) for tool in tools]
        if forced := structured.forced_tools(tools, choice):
            grammar = self._engine.call_format.grammar(forced)
        if response_format := options.pop("response_format", None):
            if tools:
                raise PrefetchRagError("a call takes tools or a response_format, not both")
            schema = structured.schema_in(response_format)
            turns, grammar = structured.asking_for(schema, turns), json_grammar(schema)
        names = [tool["function"]["name"] for tool in tools]
        is_parallel = options.pop("parallel_tool_calls", None) is not False
        reply = Reply(self._engine.call_format if tools else None, names, is_parallel)
        return self._answer(Chat(turns, tools), options, grammar), reply

    def _last_chunk(self, answer: Answer, reply: Reply) -> ChatGenerationChunk:
        metadata = self._metadata(answer.report)
        return ChatGenerationChunk(message=reply.last_chunk(answer.report, metadata))
