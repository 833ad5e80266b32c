"""`PredictivePrefetchLLM` offers the engine to LangChain as a chat model."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManagerForLLMRun,
    CallbackManagerForLLMRun,
)
from langchain_core.language_models import LangSmithParams, LanguageModelInput, ModelProfile
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict

from langchain_prefetch_rag import structured
from langchain_prefetch_rag.host import LangChainHost, apieces_of, lead_of, overrides_of, pieces_of
from langchain_prefetch_rag.messages import Reply, as_message
from langchain_prefetch_rag.notices import ListenedChatModel, Listeners
from prefetch_rag import PrefetchRagError
from prefetch_rag.engine.answer import Answer
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.shape import ANY_OBJECT
from prefetch_rag.model.text.tools import forced_tools
from prefetch_rag.plugin.ways import Lead


class PredictivePrefetchLLM(LangChainHost, ListenedChatModel):
    """This local Hugging Face chat model reuses the stored KV of its prompt's chunks.

    Use it in place of `ChatHuggingFace`, and give it the `AsyncPrefetchRetriever` of your chain.
    Its arguments are listed in `docs/reference.md`.

    Example:
        retriever = AsyncPrefetchRetriever(retriever=vectorstore.as_retriever())
        llm = PredictivePrefetchLLM(model="HuggingFaceTB/SmolLM3-3B", retriever=retriever)
        llm.prebuild(vectorstore)
    """

    model_config = ConfigDict(extra="forbid")

    streaming: bool = False

    def _resolve_model_profile(self) -> ModelProfile:
        return ModelProfile(
            name=self._engine.name,
            max_input_tokens=max(1, self._engine.window - self.max_new_tokens),
            max_output_tokens=self.max_new_tokens,
            text_inputs=True,
            text_outputs=True,
            image_inputs=False,
            audio_inputs=False,
            video_inputs=False,
            reasoning_output=self._engine.can_reason,
            tool_calling=True,
            tool_choice=True,
            structured_output=True,
            temperature=True,
        )

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer the model tools. A grammar makes its answer obey `tool_choice`."""
        described = [convert_to_openai_tool(tool) for tool in tools]
        forced_tools(described, tool_choice)  # This refuses a bad choice before any call.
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
        """Return a runnable whose answers obey the schema. Every `method` uses a grammar."""
        if method not in structured.METHODS:
            raise PrefetchRagError(f"method must be one of {', '.join(structured.METHODS)}")
        shape = structured.json_schema_of(schema) if schema else ANY_OBJECT
        llm = self.bind(
            response_format=_as_format(shape),
            ls_structured_output_format={"kwargs": {"method": method}, "schema": schema or shape},
        )
        return structured.parsed(llm, schema, include_raw)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        known = {"model": self._engine.name, "max_tokens": self.max_new_tokens}
        params = super()._get_ls_params(stop or self.stop, **known | kwargs)
        params["ls_provider"] = self._llm_type
        return params

    def _generate_with_cache(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        llm = self._for_the_cache(kwargs)
        return ListenedChatModel._generate_with_cache(llm, messages, stop, run_manager, **kwargs)

    async def _agenerate_with_cache(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        llm = self._for_the_cache(kwargs)
        return await ListenedChatModel._agenerate_with_cache(
            llm, messages, stop, run_manager, **kwargs
        )

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        chunks = self._stream(messages, stop, run_manager, _is_unheard(run_manager), **kwargs)
        return generate_from_stream(chunks)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        chunks = self._astream(messages, stop, run_manager, _is_unheard(run_manager), **kwargs)
        return await agenerate_from_stream(chunks)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        _is_whole: bool = False,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        listeners = Listeners.of(run_manager) or Listeners.current()
        answer, reply = self._chat(messages, overrides_of(stop, kwargs), lead_of(listeners))
        with closing(pieces_of(answer, listeners, _is_whole)) as pieces:
            for message in filter(None, map(reply.chunk, pieces)):
                chunk = ChatGenerationChunk(message=message)
                if run_manager:
                    run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                yield chunk
        yield self._last_chunk(answer, reply)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        _is_whole: bool = False,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        listeners = Listeners.of(run_manager) or Listeners.current()
        answer, reply = self._chat(messages, overrides_of(stop, kwargs), lead_of(listeners))
        async with aclosing(apieces_of(answer, listeners, _is_whole)) as pieces:
            async for piece in pieces:
                if message := reply.chunk(piece):
                    chunk = ChatGenerationChunk(message=message)
                    if run_manager:
                        await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                    yield chunk
        yield self._last_chunk(answer, reply)

    def _chat(
        self, messages: list[BaseMessage], options: dict[str, Any], lead: Lead
    ) -> tuple[Answer, Reply]:
        options["tools"] = [convert_to_openai_tool(tool) for tool in options.get("tools") or ()]
        if isinstance(schema := options.get("response_format"), type):
            options["response_format"] = _as_format(structured.json_schema_of(schema))
        return self._chat_answer(Chat(list(map(as_message, messages))), options, lead), Reply()

    def _last_chunk(self, answer: Answer, reply: Reply) -> ChatGenerationChunk:
        metadata = self._metadata(answer.report)
        return ChatGenerationChunk(message=reply.last_chunk(answer.report, metadata))


def _is_unheard(run_manager: Any) -> bool:
    """Say whether no handler wants a run's tokens one by one."""
    return not run_manager or all(handler.ignore_llm for handler in run_manager.handlers)


def _as_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "json_object", "schema": schema}
