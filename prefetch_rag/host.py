"""What `PredictivePrefetchLLM` is in either framework, apart from the framework's types."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError

from prefetch_rag.answer import Answer
from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.engine import Engine, Source
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.prompt import Message
from prefetch_rag.report import BuildReport

REPORT_KEY = "prefetch_rag"


class EngineHost(Settings):
    retriever: Any = Field(default=None, exclude=True, repr=False)
    _engine: Engine = PrivateAttr()

    @abstractmethod
    def _as_source(self, retriever: Any) -> Source:
        """Translate one of the framework's retrievers, or raise."""

    @abstractmethod
    def _as_chunk(self, document: Any) -> Chunk:
        """Translate one of the framework's documents, or raise."""

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        source = self._source()
        self._engine = Engine(self)
        self._engine.bind(source)

    def prebuild(self, documents: Iterable[Any]) -> BuildReport:
        """Store the KV of documents, nodes or strings. Returns when all of them are on disk."""
        if isinstance(documents, str) or hasattr(documents, "metadata"):
            documents = [documents]
        chunks = (Chunk.of(it) if isinstance(it, str) else self._as_chunk(it) for it in documents)
        return self._engine.prebuild(
            chunks, len(documents) if isinstance(documents, Sized) else None
        )

    def forget(self, ids: Iterable[str]) -> int:
        """Delete every version stored under these node ids. Returns how many files that was."""
        return self._engine.forget([ids] if isinstance(ids, str) else ids, self._source())

    def with_retriever(self, retriever: Any) -> Self:
        """A copy that shares the model and the store, and looks things up in `retriever`."""
        copy = self.model_copy(update={"retriever": retriever})
        self._engine.bind(copy._source())
        return copy

    def _description(self) -> dict[str, Any]:
        """The settings as plain data, for tracers and for the keys of answer caches."""
        settings = self.model_dump(mode="json", include=set(Settings.model_fields))
        return {"model": self._engine.name, "weights": self._engine.runtime.fingerprint, **settings}

    def _source(self) -> Source | None:
        return None if self.retriever is None else self._as_source(self.retriever)

    def _answer(
        self,
        request: Sequence[Message] | str,
        stop: Sequence[str] | None,
        overrides: dict[str, Any],
    ) -> Answer:
        known = Decoding.model_fields
        if unknown := sorted(overrides.keys() - known.keys()):
            raise PrefetchRagError(
                f"unknown argument {', '.join(unknown)}; a call takes stop, {', '.join(known)}"
            )
        try:
            decoding = Decoding(**{name: getattr(self, name) for name in known} | overrides)
        except ValidationError as error:
            raise PrefetchRagError(describe(error)) from error
        stop = [stop] if isinstance(stop, str) else stop or ()
        return self._engine.answer(request, decoding, self._source(), stop)
