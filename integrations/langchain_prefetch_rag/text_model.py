"""`PredictivePrefetchTextLLM` offers the engine to LangChain as a text model."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from itertools import takewhile
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM
from langchain_core.outputs import Generation, GenerationChunk, LLMResult
from langchain_core.runnables import Runnable
from langchain_core.runnables.config import get_executor_for_config
from pydantic import ConfigDict

from langchain_prefetch_rag.host import (
    JOINED_KEY,
    LangChainHost,
    apieces_of,
    lead_of,
    overrides_of,
    pieces_of,
)
from langchain_prefetch_rag.notices import Listeners
from prefetch_rag import Report


class PredictivePrefetchTextLLM(LangChainHost, BaseLLM):
    """Use this in place of `HuggingFacePipeline`. It continues a prompt with no chat template."""

    model_config = ConfigDict(extra="forbid")

    # The batch methods of `BaseLLM` would tell the first prompt's handlers about every answer.
    batch = Runnable.batch
    abatch = Runnable.abatch

    def generate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return BaseLLM.generate(self._for_the_cache(kwargs), *args, **kwargs)

    async def agenerate(self, *args: Any, **kwargs: Any) -> LLMResult:
        return await BaseLLM.agenerate(self._for_the_cache(kwargs), *args, **kwargs)

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        run_manager = run_manager if len(prompts) == 1 else None
        streams = (self._stream(prompt, stop, run_manager, **kwargs) for prompt in prompts)
        if len(prompts) == 1:
            return LLMResult(generations=[[_whole(list(stream))] for stream in streams])
        is_over = threading.Event()

        def answer(stream: Iterator[GenerationChunk]) -> list[Generation]:
            return [_whole(list(takewhile(lambda _: not is_over.is_set(), stream)))]

        with get_executor_for_config(None) as threads:
            try:
                return LLMResult(generations=list(threads.map(answer, list(streams))))
            finally:
                is_over.set()  # after an error or Ctrl-C, the others end at their next piece

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        run_manager = run_manager if len(prompts) == 1 else None

        async def answer(prompt: str) -> list[Generation]:
            return [_whole([it async for it in self._astream(prompt, stop, run_manager, **kwargs)])]

        tasks = [asyncio.ensure_future(answer(prompt)) for prompt in prompts]
        try:
            return LLMResult(generations=await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        listeners = Listeners.of(run_manager)
        answer = self._answer(prompt, overrides_of(stop, kwargs), lead_of(listeners))
        with closing(pieces_of(answer, listeners)) as pieces:
            for piece in pieces:
                assert isinstance(piece, str)  # a finished prompt is only continued
                chunk = GenerationChunk(text=piece)
                if run_manager:
                    run_manager.on_llm_new_token(piece, chunk=chunk)
                yield chunk
        yield self._last_chunk(answer.report)

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        listeners = Listeners.of(run_manager)
        answer = self._answer(prompt, overrides_of(stop, kwargs), lead_of(listeners))
        async with aclosing(apieces_of(answer, listeners)) as pieces:
            async for piece in pieces:
                assert isinstance(piece, str)  # a finished prompt is only continued
                chunk = GenerationChunk(text=piece)
                if run_manager:
                    await run_manager.on_llm_new_token(piece, chunk=chunk)
                yield chunk
        yield self._last_chunk(answer.report)

    def _last_chunk(self, report: Report) -> GenerationChunk:
        joined = {JOINED_KEY: report.joined} if report.joined else {}
        return GenerationChunk(text="", generation_info=self._metadata(report) | joined)


def _whole(chunks: list[GenerationChunk]) -> Generation:
    text = "".join(chunk.text for chunk in chunks)
    return Generation(text=text, generation_info=chunks[-1].generation_info)
