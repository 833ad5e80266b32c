"""`PluginBase` is the part of `PredictivePrefetchLLM` that needs no framework's types."""

import operator
import os
import uuid
from abc import abstractmethod
from functools import cache, partial
from typing import Any, Literal, Self, SupportsIndex, TypeVar, overload

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from prefetch_rag.chunk import Chunk
from prefetch_rag.cluster.building import is_dataset, prebuild_on_ray
from prefetch_rag.config import Decoding, Method, Settings
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source, Way
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.loading import is_name
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import SHAPE_OPTIONS, Shape, shaped
from prefetch_rag.plugin import contents
from prefetch_rag.plugin.origins import origin_of
from prefetch_rag.plugin.overhearing import listen
from prefetch_rag.plugin.retrieving import states_within
from prefetch_rag.plugin.runs import Retrieval
from prefetch_rag.plugin.ways import Given, Lead, with_way
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.building.handle import BuildHandle, ChunkFeed
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.util.urls import without_secrets

Model = TypeVar("Model", bound=BaseModel)
REPORT_KEY = "prefetch_rag"
_ENGINE_FIELDS = sorted(Settings.model_fields.keys() - Decoding.model_fields.keys())


class PluginBase(Settings):
    retriever: Any = Field(default=None, exclude=True, repr=False)
    _built: tuple[int, list[Any], Engine] | None = PrivateAttr(default=None)
    _bound: tuple[Any, Engine] | None = PrivateAttr(default=None)
    _overheard: RecentRetrievals = PrivateAttr(default_factory=RecentRetrievals)
    _scope: str = PrivateAttr(default="")

    @abstractmethod
    def _as_given(self, retriever: Any) -> Given:
        """Translate one of the framework's retrievers, or raise."""

    @abstractmethod
    def _way_through(self, retrieval: Retrieval | None) -> Way:
        """Return the way through this LLM's retriever, with the arguments of that retrieval."""

    @abstractmethod
    def _as_chunk(self, document: Any) -> Chunk:
        """Translate one of the framework's documents, or raise."""

    @abstractmethod
    def _contents(self, holder: Any) -> Any:
        """Return the documents or the Chroma collection behind `holder`, or else `holder`."""

    @abstractmethod
    def _watch_the_framework(self) -> None:
        """Have the framework show us its runs and retrievals. This may be called again."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._given()  # This refuses a wrong retriever before the model is loaded.
        self._bind()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "retriever":  # it must look ahead in the retrieval before the next call
            self._bind()

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self.__copy__()  # copies share the model, the store and the retriever

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle the LLM as its settings, for another process, if the model is given by name."""
        if not is_name(self.model):
            return super().__reduce_ex__(protocol)
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)._rebuilt, (fields, self._scope)

    @classmethod
    def _rebuilt(cls, fields: dict[str, Any], scope: str) -> Self:
        llm = cls(**fields)
        llm._scope = scope  # a tenant's copy must not share prefixes in the other process either
        return llm

    @property
    def _engine(self) -> Engine:
        """Return the engine. It is made anew after one of its settings changed, or a fork."""
        values, built = [getattr(self, name) for name in _ENGINE_FIELDS], self._built
        if not built or built[0] != os.getpid() or any(map(operator.is_not, values, built[1])):
            engine = Engine(self._engine_settings(), self._components())
            self._built = built = os.getpid(), values, engine
        return built[2]

    def _components(self) -> Components:
        return Components()

    def _engine_settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in _ENGINE_FIELDS})

    def _bind(self) -> None:
        """Bind the engine to the retriever, unless that has been done."""
        engine, bound = self._engine, self._bound
        if not bound or bound[0] is not self.retriever or bound[1] is not engine:
            self._watch_the_framework()
            engine.bind(self._source())
            for state in states_within(self.retriever):
                state.serve(self._method({}).prefetch)
            self._bound = self.retriever, engine

    @overload
    def prebuild(
        self,
        documents: Any,
        workers: int | None = None,
        *,
        wait: Literal[True] = True,
        prune: bool = False,
    ) -> BuildReport: ...

    @overload
    def prebuild(
        self, documents: Any, *, wait: Literal[False], prune: bool = False
    ) -> BuildHandle: ...

    def prebuild(
        self, documents: Any, workers: int | None = None, *, wait: bool = True, prune: bool = False
    ) -> BuildReport | BuildHandle:
        """Compute and store the KV of chunks, so that later prompts can reuse it.

        Args:
            documents: These are documents, nodes or strings, or a vector store, an index, a
                parent retriever, a Chroma collection, or a Ray dataset of `text` and `id`.
            workers: The build runs on this many Ray workers.
            wait: With `False`, the build runs in the background, and a handle is returned.
            prune: With `True`, the chunks that have left this source are then deleted.
        """
        engine, settings = self._engine, self._engine_settings()
        if not wait and (workers is not None or is_dataset(documents)):
            raise PrefetchRagError("a prebuild on Ray cannot take wait=False")
        if is_dataset(documents):
            if prune:
                raise PrefetchRagError("prune cannot list a Ray dataset: pass the vector store")
            return prebuild_on_ray(engine, settings, documents, workers)
        held = self._contents(documents)
        items, total = contents.items_of(held)
        feed, upkeep = ChunkFeed(items, self._chunk_of, total), engine.upkeep
        build = partial(upkeep.prebuild, feed, total, feed.began_ns, lambda: feed.is_cancelled)
        if workers is not None:
            build = partial(prebuild_on_ray, engine, settings, feed, workers)
        build = partial(contents.build_from, upkeep, feed, origin_of(documents, held), build, prune)
        return build() if wait else BuildHandle(feed, build)

    def forget(self, items: Any = (), *, ids: Any = ()) -> int:
        """Delete chunks from the store, and return the number of entries that were deleted.

        `items` may be anything that `prebuild` takes, or the ids of chunks or of whole documents.
        `ids` is another name for it. Delete the chunks from your vector store first, or the next
        retrieval stores them again.
        """
        given = [it for each in (items, ids) for it in contents.items_of(self._contents(each))[0]]
        chunks = (self._chunk_of(it) for it in given if not isinstance(it, str))
        strings = [it for it in given if isinstance(it, str)]
        return contents.forget(self._engine.upkeep, chunks, strings, self._source())

    def _chunk_of(self, item: Any) -> Chunk:
        if isinstance(item, Chunk):
            return item
        return Chunk.of(item) if isinstance(item, str) else self._as_chunk(item)

    def reset_adaptation(self) -> None:
        """Forget what online adaptation has learnt, by deleting its file."""
        self._engine.reset_adaptation()

    def with_retriever(self, retriever: Any) -> Self:
        """Return a copy that shares the model and the store, and looks things up in `retriever`.

        It shares no prompt prefixes, so its reports and timing reveal nothing of others' prompts.
        """
        self._bind()  # Otherwise, after a fork, each copy would load the model.
        copy = self.model_copy(update={"retriever": retriever})
        copy._scope = uuid.uuid4().hex
        copy._bind()
        return copy

    def _description(self) -> dict[str, Any]:
        """Return the settings as plain data, for tracers and for the keys of answer caches."""
        checked = Settings(**{name: getattr(self, name) for name in Settings.model_fields})
        settings = checked.model_dump(mode="json")
        settings["store"] = settings["store"] and without_secrets(settings["store"])
        return {"model": self._engine.name, "weights": self._engine.fingerprint, **settings}

    def _given(self) -> Given:
        return Given() if self.retriever is None else self._as_given(self.retriever)

    def _source(self, given: Given | None = None) -> Source:
        _, state, look_up, *_, holder = given or self._given()
        if state:
            origin = (
                None if holder is None else cache(lambda: origin_of(holder, self._contents(holder)))
            )
            return Source(None, state.retrieved, look_up, scope=self._scope, origin=origin)
        listen(self._overheard)
        return Source(None, self._overheard, look_up, is_overheard=True, scope=self._scope)

    def _chat_answer(self, chat: Chat, options: dict[str, Any], lead: Lead) -> Answer:
        """Answer a chat. The options for tools and JSON are OpenAI's."""
        overrides = {name: it for name, it in options.items() if name not in SHAPE_OPTIONS}
        chat, shape = shaped(chat, **{name: options.get(name) for name in SHAPE_OPTIONS})
        return self._answer(chat, overrides, lead, shape)

    def _answer(
        self, request: Request, overrides: dict[str, Any], lead: Lead, shape: Shape | None = None
    ) -> Answer:
        known, overrides = [*Decoding.model_fields, *Method.model_fields], dict(overrides)
        if "max_tokens" in overrides:
            overrides["max_new_tokens"] = overrides.pop("max_tokens")
        if unknown := sorted(overrides.keys() - known):
            raise PrefetchRagError(
                f"unknown argument {', '.join(unknown)}; a call takes {', '.join(known)}"
            )
        if isinstance(more := overrides.get("chat_template_kwargs", {}) or {}, dict):
            overrides["chat_template_kwargs"] = (self.chat_template_kwargs or {}) | more
        decoding, method = self._overridden(Decoding, overrides), self._method(overrides)
        self._bind()
        given = self._given()
        source = with_way(self._source(given), given, lead, method.prefetch, self._way_through)
        return self._engine.answer(request, decoding, source, shape, method)

    def _method(self, overrides: dict[str, Any]) -> Method:
        return self._overridden(Method, overrides)

    def _overridden(self, kind: type[Model], overrides: dict[str, Any]) -> Model:
        try:
            return kind(**{it: overrides.get(it, getattr(self, it)) for it in kind.model_fields})
        except ValidationError as error:
            raise PrefetchRagError(describe(error)) from error
