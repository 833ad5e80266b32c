"""Prefetches, joins and misses reach a run's handlers as LangChain events."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tracers.base import AsyncBaseTracer, BaseTracer
from langchain_core.utils.uuid import uuid7

from prefetch_rag.scheduling.events import Notice

# LangChain hands a chat model no run manager when it streams.
_current: ContextVar["Listeners | None"] = ContextVar("listeners", default=None)


@dataclass(frozen=True)
class Listeners:
    """This tells a run's handlers of events. Tracers ignore custom ones, and get a child run."""

    manager: Any
    run_id: UUID

    @classmethod
    def of(cls, run_manager: Any) -> Self | None:
        return cls(run_manager, run_manager.run_id) if run_manager else None

    @staticmethod
    def current() -> "Listeners | None":
        return _current.get()

    def tell(self, notice: Notice) -> None:
        name, (plain, tracing) = f"prefetch_rag.{notice.kind}", self._settings()
        CallbackManager(**plain).on_custom_event(name, notice.data, self.run_id)
        run = CallbackManager(**tracing).on_chain_start(None, notice.data, name=name)
        run.on_chain_end({})

    async def atell(self, notice: Notice) -> None:
        name, (plain, tracing) = f"prefetch_rag.{notice.kind}", self._settings()
        await AsyncCallbackManager(**plain).on_custom_event(name, notice.data, self.run_id)
        manager = AsyncCallbackManager(**tracing)
        await (await manager.on_chain_start(None, notice.data, name=name)).on_chain_end({})

    def _settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        manager = self.manager
        shared = {"tags": manager.tags, "metadata": manager.metadata, "parent_run_id": self.run_id}
        tracers = [it for it in manager.handlers if isinstance(it, BaseTracer | AsyncBaseTracer)]
        return shared | {"handlers": manager.handlers}, shared | {"handlers": tracers}


@contextmanager
def listening(listeners: Listeners | None) -> Iterator[None]:
    token = _current.set(listeners)
    try:
        yield
    finally:
        _current.reset(token)


class ListenedChatModel(BaseChatModel):
    """This gives `_stream` and `_astream` their run's handlers, as `Listeners.current()`."""

    def _generate_with_cache(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        with listening(Listeners.of(run_manager)):
            return super()._generate_with_cache(messages, stop, run_manager, **kwargs)

    async def _agenerate_with_cache(
        self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        with listening(Listeners.of(run_manager)):
            return await super()._agenerate_with_cache(messages, stop, run_manager, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        config, listeners = self._prepare_run(config)
        chunks: Any = super().stream(input, config, **kwargs)
        with closing(chunks):
            # It must not span a yield, as the caller shares the context.
            with listening(listeners):
                first = next(chunks)
            yield first
            yield from chunks

    async def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        config, listeners = self._prepare_run(config)
        chunks: Any = super().astream(input, config, **kwargs)
        async with aclosing(chunks):
            with listening(listeners):
                first = await anext(chunks)
            yield first
            async for chunk in chunks:
                yield chunk

    def _prepare_run(self, config: RunnableConfig | None) -> tuple[RunnableConfig, Listeners]:
        config = ensure_config(config)
        run_id = config["run_id"] = config.get("run_id") or uuid7()
        manager = CallbackManager.configure(
            config.get("callbacks"),
            self.callbacks,
            inheritable_tags=config.get("tags"),
            local_tags=self.tags,
            inheritable_metadata=config.get("metadata"),
            local_metadata=self.metadata,
        )
        return config, Listeners(manager, run_id)
