"""The integrations, the server and the command line reach the model only through `Engine`."""

import contextvars
import copy
import threading
import weakref
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from prefetch_rag.config import Decoding, Method, Reuse, Settings
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.fetching import Factories, Fetching
from prefetch_rag.engine.log import CallLog, log_path
from prefetch_rag.engine.pipeline import Pipeline
from prefetch_rag.engine.request import Call, Source
from prefetch_rag.engine.upkeep import Upkeep
from prefetch_rag.engine.wiring import make_prefiller
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Chat, with_kwargs
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import Shape
from prefetch_rag.reuse.building.background import BackgroundBuilder
from prefetch_rag.reuse.building.builder import ChunkBuilder
from prefetch_rag.reuse.building.encoder import EntryEncoder
from prefetch_rag.reuse.calibration.fitter import QuickFitter
from prefetch_rag.reuse.calibration.folder import choose_calibration, learned_transform
from prefetch_rag.store.remote_store import open_store

NO_SOURCE = Source(None)


class Engine:
    def __init__(self, settings: Settings, components: Components | None = None) -> None:
        components = components or Components()
        try:
            self._store = open_store(settings)
            self._model = model = LoadedModel(settings, components.backends)
            self._calibration = choose_calibration(settings.calibration, model.signature)
            self._prefetchers = Factories(model, settings.prefetch)
            self._wire(settings, components)
        except PermissionError as error:
            raise PrefetchRagError(
                f"this user may not use {error.filename}: name folders of its own with store= and "
                f"PREFETCH_RAG_CACHE"
            ) from error
        log_path(model)

        self.name = model.name
        self.prefetch = settings.prefetch
        self.fingerprint = model.runtime.fingerprint
        self.window = model.runtime.window
        self.device: torch.device = model.runtime.device
        self.backend_description = model.runtime.backend.description
        self.tokenizer = model.encoder.tokenizer
        self.can_reason = model.encoder.reasoning.is_expected

    def _wire(self, settings: Settings, components: Components) -> None:
        model, self._settings, self._components = self._model, settings, components
        self._variants: dict[Reuse, Self] = {}
        self._varying = threading.Lock()
        prefiller = make_prefiller(model, self._store, settings, self._calibration, components)
        chunks = prefiller.chunks
        builder: ChunkBuilder | None = None
        background: BackgroundBuilder | None = None
        if model.runtime.rotation:
            fitter = QuickFitter(model, self._calibration.folder)
            learned = partial(learned_transform, settings.calibration, model.signature)
            entries = EntryEncoder(settings.codec, learned, fitter)
            builder = ChunkBuilder(model, chunks, entries, fitter)
        if builder and settings.build_misses and not chunks.why_unused:
            background = BackgroundBuilder(builder)
            weakref.finalize(self, background.stop)
        self.upkeep = Upkeep(model, chunks, prefiller.prefixes, builder, background)
        self._log = CallLog(model.name, chunks, uses_chunks=settings.reuse == "repair")
        self._fetching = Fetching(self._prefetchers, chunks)
        stages = chunks, prefiller, self._fetching, background
        self._pipeline = Pipeline(model, *stages, components, settings.working_kv_mb)

    def variant(self, components: Components | None = None, **reuse_settings: Any) -> Self:
        """Return an engine on the same model, store and calibration, with empty memory caches."""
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
        method: Method | None = None,
    ) -> Answer:
        self._model.check_weights()
        if not isinstance(request, str):
            chat = request if isinstance(request, Chat) else Chat(request)
            request = with_kwargs(chat, decoding.chat_template_kwargs)
        caller, method = contextvars.copy_context(), method or self._settings
        source, engine = source or NO_SOURCE, self.reusing(method.reuse)
        # Its own scope keeps the call from inheriting KV that had less repair.
        if method.repair_share != self._settings.repair_share:
            source = replace(source, scope=f"{source.scope}/{method.repair_share}")
        call = Call(request, decoding, source, shape or Shape(), caller, method)
        job = partial(engine._pipeline.run, call)
        log = partial(engine._log.write, call)
        return Answer(self._model.runtime, job, self._settings.max_calls, log, call.reader)

    def reusing(self, reuse: Reuse) -> Self:
        """Return the engine for a call's `reuse`. Each keeps prefixes of its own kind."""
        if reuse == self._settings.reuse:
            return self
        with self._varying:
            if reuse not in self._variants:
                self._variants[reuse] = self.variant(reuse=reuse)
            return self._variants[reuse]

    def bind(self, source: Source | None) -> None:
        """Get ready to fetch from a source, and to load the KV of whatever it returns."""
        self._fetching.bind(source or NO_SOURCE)

    def token_ids(self, text: str) -> list[int]:
        return self._model.encoder.encode_text(text)[0]

    def reset_adaptation(self) -> None:
        self._prefetchers.reset_adaptation()
