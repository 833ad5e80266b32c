"""What `PredictivePrefetchLLM` is in either framework, apart from the framework's types."""

import operator
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from prefetch_rag.chunk import Chunk
from prefetch_rag.cluster.building import is_dataset, prebuild_on_ray
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import SHAPE_OPTIONS, Shape, shaped
from prefetch_rag.plugin.collection import CollectionChunks, is_collection
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.util.urls import without_secrets

REPORT_KEY = "prefetch_rag"
_DOCUMENT_MARKS = ("page_content", "get_content")
_ENGINE_FIELDS = sorted(Settings.model_fields.keys() - Decoding.model_fields.keys())


class PluginBase(Settings):
    retriever: Any = Field(default=None, exclude=True, repr=False)
    _built: tuple[list[Any], Engine] | None = PrivateAttr(default=None)
    _bound: tuple[Any, Engine, str] | None = PrivateAttr(default=None)

    @abstractmethod
    def _as_source(self, retriever: Any) -> Source:
        """Translate one of the framework's retrievers, or raise."""

    @abstractmethod
    def _as_chunk(self, document: Any) -> Chunk:
        """Translate one of the framework's documents, or raise."""

    @abstractmethod
    def _contents(self, holder: Any) -> Any:
        """The documents, or the Chroma collection, of a vector store or an index. Else `holder`."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._source()  # refuses a wrong retriever before the model is loaded
        self._binding()

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self.__copy__()  # copies share the model, the store and the retriever

    @property
    def _engine(self) -> Engine:
        """Made again when a setting that it was made from has been assigned or copied over."""
        values = [getattr(self, name) for name in _ENGINE_FIELDS]
        if not self._built or any(map(operator.is_not, values, self._built[0])):
            self._built = values, Engine(self._engine_settings(), self._components())
        return self._built[1]

    def _components(self) -> Components:
        return Components()

    def _engine_settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in _ENGINE_FIELDS})

    def _binding(self) -> str:
        """Bind the engine to the retriever, if that is still to do. Returns a name for the pair."""
        engine, bound = self._engine, self._bound
        if not bound or bound[0] is not self.retriever or bound[1] is not engine:
            engine.bind(self._source())
            self._bound = bound = self.retriever, engine, uuid.uuid4().hex
        return bound[2]

    def prebuild(self, documents: Any, workers: int | None = None) -> BuildReport:
        """Store the KV of documents, nodes or strings, or of all that a vector store, an index or
        a Chroma collection holds. Returns when all of them are on disk.

        With `workers`, or for a Ray dataset of `text` and `id`, it runs on Ray Data.
        """
        if is_dataset(documents):
            return prebuild_on_ray(self._engine, self._engine_settings(), documents, workers)
        chunks, total = self._chunks(self._contents(documents))
        if workers is not None:
            return prebuild_on_ray(self._engine, self._engine_settings(), chunks, workers)
        return self._engine.prebuild(chunks, total)

    def _chunks(self, documents: Any) -> tuple[Iterable[Chunk], int | None]:
        """With their number, if that is known."""
        if is_collection(documents):
            return CollectionChunks(documents), int(documents.count())
        if isinstance(documents, str) or any(hasattr(documents, it) for it in _DOCUMENT_MARKS):
            documents = [documents]
        if isinstance(documents, BaseModel) or not isinstance(documents, Iterable):
            raise PrefetchRagError(
                f"cannot list what a {type(documents).__name__} holds: pass its documents"
            )
        each = (Chunk.of(it) if isinstance(it, str) else self._as_chunk(it) for it in documents)
        return each, operator.length_hint(documents) or None

    def forget(self, ids: Iterable[str]) -> int:
        """Delete every version stored under these node ids. Returns how many files that was."""
        return self._engine.forget([ids] if isinstance(ids, str) else ids, self._source())

    def reset_adaptation(self) -> None:
        """Forget what online adaptation has learnt, by deleting its file."""
        self._engine.reset_adaptation()

    def with_retriever(self, retriever: Any) -> Self:
        """A copy that shares the model and the store, and looks things up in `retriever`."""
        copy = self.model_copy(update={"retriever": retriever})
        copy._binding()
        return copy

    def _description(self) -> dict[str, Any]:
        """The settings as plain data, for tracers and for the keys of answer caches."""
        checked = Settings(**{name: getattr(self, name) for name in Settings.model_fields})
        settings = checked.model_dump(mode="json")
        settings["store"] = settings["store"] and without_secrets(settings["store"])
        if self.retriever is not None and checked.prefetch.mode != "off":
            settings["retriever"] = (
                self._binding()
            )  # its chunks shape the answer, unseen by a cache
        return {"model": self._engine.name, "weights": self._engine.fingerprint, **settings}

    def _source(self) -> Source | None:
        if self.retriever is None:
            return None
        return replace(self._as_source(self.retriever), identity=id(self.retriever))

    def _chat_answer(self, chat: Chat, options: dict[str, Any]) -> Answer:
        """The options for tools and JSON are OpenAI's."""
        overrides = {name: it for name, it in options.items() if name not in SHAPE_OPTIONS}
        chat, shape = shaped(chat, **{name: options.get(name) for name in SHAPE_OPTIONS})
        return self._answer(chat, overrides, shape)

    def _answer(
        self, request: Request, overrides: dict[str, Any], shape: Shape | None = None
    ) -> Answer:
        known, overrides = Decoding.model_fields, dict(overrides)
        if "max_tokens" in overrides:
            overrides["max_new_tokens"] = overrides.pop("max_tokens")
        if unknown := sorted(overrides.keys() - known.keys()):
            raise PrefetchRagError(
                f"unknown argument {', '.join(unknown)}; a call takes {', '.join(known)}"
            )
        if isinstance(more := overrides.get("chat_template_kwargs", {}) or {}, dict):
            overrides["chat_template_kwargs"] = (self.chat_template_kwargs or {}) | more
        try:
            decoding = Decoding(**{name: getattr(self, name) for name in known} | overrides)
        except ValidationError as error:
            raise PrefetchRagError(describe(error)) from error
        self._binding()
        return self._engine.answer(request, decoding, self._source(), shape)
