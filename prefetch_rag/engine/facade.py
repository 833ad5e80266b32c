"""The framework-neutral LLM: all that the integrations, the server and the command line call."""

import contextvars
import copy
import logging
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.fetching import Fetching
from prefetch_rag.engine.log import CallLog, log_path
from prefetch_rag.engine.pipeline import Pipeline
from prefetch_rag.engine.request import Call, Source
from prefetch_rag.engine.wiring import make_prefiller
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Chat, with_kwargs
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import Shape
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.reuse.building.background import BackgroundBuilder
from prefetch_rag.reuse.building.builder import ChunkBuilder
from prefetch_rag.reuse.building.encoder import EntryEncoder
from prefetch_rag.reuse.building.estimate import Estimate, estimate
from prefetch_rag.reuse.building.handle import ChunkFeed
from prefetch_rag.reuse.building.prebuild import not_stored, prebuild
from prefetch_rag.reuse.calibration.fitter import QuickFitter
from prefetch_rag.reuse.calibration.folder import choose_calibration, learned_transform
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.remote_store import open_store

logger = logging.getLogger(__name__)

NO_SOURCE = Source(None)


class Engine:
    def __init__(self, settings: Settings, components: Components | None = None) -> None:
        components = components or Components()
        self._feeds: weakref.WeakSet[ChunkFeed] = weakref.WeakSet()
        try:
            self._store = open_store(settings)
            self._model = model = LoadedModel(settings, components.backends)
            self._calibration = choose_calibration(settings.calibration, model.signature)
            self._prefetchers = components.prefetchers(settings.prefetch, model)
            self._wire(settings, components)
        except PermissionError as error:
            raise PrefetchRagError(
                f"this user may not use {error.filename}: name folders of its own with store= and "
                f"PREFETCH_RAG_CACHE"
            ) from error
        log_path(model)

        self.name = model.name
        self.fingerprint = model.runtime.fingerprint
        self.window = model.runtime.window
        self.device: torch.device = model.runtime.device
        self.backend_description = model.runtime.backend.description
        self.tokenizer = model.encoder.tokenizer
        self.can_reason = model.encoder.reasoning.is_expected
        self.store_name = self._store.name
        self.store_path = self._store.path
        self.model_folder = self._chunks.model_store.path
        """Of this model's entries. Its name identifies all that they depend on."""

    def _wire(self, settings: Settings, components: Components) -> None:
        model, self._settings, self._components = self._model, settings, components
        prefiller = make_prefiller(model, self._store, settings, self._calibration, components)
        self._chunks, self._prefixes = prefiller.chunks, prefiller.prefixes
        self._builder: ChunkBuilder | None = None
        self._background: BackgroundBuilder | None = None
        if model.runtime.rotation:
            fitter = QuickFitter(model, self._calibration.folder)
            learned = partial(learned_transform, settings.calibration, model.signature)
            entries = EntryEncoder(settings.codec, learned, fitter)
            self._builder = ChunkBuilder(model, self._chunks, entries, fitter)
        if self._builder and settings.build_misses and not self._chunks.why_unused:
            self._background = BackgroundBuilder(self._builder)
            weakref.finalize(self, self._background.stop)
        self._log = CallLog(model.name, uses_chunks=settings.reuse == "repair")
        self._fetching = Fetching(self._prefetchers, self._chunks)
        stages = self._chunks, prefiller, self._fetching, self._background
        self._pipeline = Pipeline(
            model, *stages, components, settings.working_kv_mb, settings.repair_share
        )

    def variant(self, components: Components | None = None, **reuse_settings: Any) -> Self:
        """An engine on the same model, store and calibration, with empty memory caches."""
        variant = copy.copy(self)
        variant._wire(
            self._settings.model_copy(update=reuse_settings), components or self._components
        )
        return variant

    def answer(
        self,
        request: Request,
        decoding: Decoding,
        source: Source | None = None,
        shape: Shape | None = None,
    ) -> Answer:
        self._model.check_weights()
        if not isinstance(request, str):
            chat = request if isinstance(request, Chat) else Chat(request)
            request = with_kwargs(chat, decoding.chat_template_kwargs)
        caller, has_forgotten = contextvars.copy_context(), self._store.watch_forgets()
        call = Call(request, decoding, source or NO_SOURCE, shape or Shape(), caller, has_forgotten)
        job = partial(self._pipeline.run, call)
        log = partial(self._log.write, call)
        return Answer(self._model.runtime, job, self._settings.max_calls, log, call.reader)

    def bind(self, source: Source | None) -> None:
        """Get ready to fetch from a source, and to load the KV of whatever it returns."""
        self._fetching.bind(source or NO_SOURCE)

    def token_ids(self, text: str) -> list[int]:
        return self._model.encoder.encode_text(text)[0]

    def prebuild(self, chunks: Iterable[Chunk], total: int | None = None) -> BuildReport:
        self._model.check_weights()
        if not self._builder:
            reason = str(self._model.runtime.why_not_relocatable())
            logger.warning("nothing was stored: %s", reason)
            return BuildReport(skipped={chunk.id: reason for chunk in chunks})
        with self._store_errors("build"):
            return prebuild(self._builder, chunks, total)

    def feed(self, chunks: Iterable[Chunk], total: int | None) -> ChunkFeed:
        """For a build that `forget` must reach while it runs."""
        self._feeds.add(feed := ChunkFeed(chunks, total, lambda key: self.forget(set(), {key})))
        return feed

    def estimate(self, chunks: list[Chunk]) -> Estimate:
        return estimate(self._builder, chunks) if self._builder else Estimate(0, 0)

    def is_named(self, key: ChunkKey) -> bool:
        """Whether the store has an id for this text."""
        with self._store_errors("list"):
            return not self._store.all_aliases.is_named_only(key, set())

    def longest_part(self, source: str) -> int:
        """In characters, of the chunks that are stored under a document's id."""
        with self._store_errors("list"):
            return max((it.length for it in self._store.all_sources.keys_of(source)), default=0)

    def stored_keys(self) -> set[ChunkKey]:
        """With those that are about to be stored."""
        coming = self._background.unfinished() if self._background else []
        with self._store_errors("list"):
            stored = self._chunks.model_store.stored_keys()
        return stored | {ChunkKey.of(each.text) for each in coming}

    def needs_quick_fit(self) -> bool:
        """Whether the store lacks it, as it does before the first `prebuild`."""
        return bool(self._builder and not self._builder.has_calibration())

    def not_stored(self, chunks: list[Chunk]) -> list[Chunk]:
        """That is quick, and does not notice damage."""
        return not_stored(self._builder, chunks) if self._builder else chunks

    def is_building(self) -> bool:
        """Missed chunks, in the background."""
        return bool(self._background and self._background.is_busy())

    def wait_for_builds(self) -> None:
        if self._background:
            self._background.wait()

    def forget(self, ids: set[str], keys: set[ChunkKey], source: Source | None = None) -> int:
        """By the ids of chunks or of their documents, and by text."""
        if source and source.retrieved:  # it may have given a chunk an id that the store lacks
            keys = keys | source.retrieved.keys_under(ids)
            if source.is_overheard:  # or a new name for the text would be disputed
                source.retrieved.discard(keys)
        for feed in list(self._feeds):
            feed.leave_out([*ids, *keys])
        try:
            with self._store_errors("delete from"):
                return self._store.forget(ids, keys)
        finally:
            self.unload_chunks()
            self._prefixes.clear()

    def release(self, ids: Iterable[str], keep: Iterable[Chunk]) -> None:
        """Drop these ids, and their entries that no other id and no chunk in `keep` needs."""
        self._store.release(ids, {ChunkKey.of(chunk.text) for chunk in keep})

    def unload_chunks(self) -> None:
        """From memory, so that they are next read from their files."""
        self._chunks.model_store.hot.clear()

    def store_version(self) -> str:
        """Differs for another model or folder, and once entries may have been deleted."""
        return f"{self._chunks.model_store.stamp()} {self._store.last_forget()}"

    @contextmanager
    def _store_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PrefetchRagError(f"cannot {verb} {self.store_name}: {describe(error)}") from error

    def reset_adaptation(self) -> None:
        if self._prefetchers.adaptation:
            self._prefetchers.adaptation.reset()
