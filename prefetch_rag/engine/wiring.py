"""This module builds the stages that reuse KV from an engine's settings."""

from functools import partial

from prefetch_rag.config import Settings
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.memory import kept_bytes
from prefetch_rag.model.device_memory import pinned
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration.folder import CalibrationChoice
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.planning import Planner
from prefetch_rag.reuse.preamble import model_id
from prefetch_rag.reuse.prefill import Prefiller
from prefetch_rag.reuse.prefixes.cache import PrefixCache
from prefetch_rag.reuse.prefixes.saved import SavedPrefixes
from prefetch_rag.store.folder import Store
from prefetch_rag.store.segments import Segments


def make_prefiller(
    model: LoadedModel,
    store: Store,
    settings: Settings,
    calibration: CalibrationChoice,
    components: Components,
) -> Prefiller:
    runtime, half_memory = model.runtime, kept_bytes(model.runtime, settings.memory_cap_mb)
    model_store = store.model_store(model_id(model), half_memory)
    model_store.prepare = partial(pinned, device=runtime.device)
    why_unused = runtime.why_not_relocatable()
    if settings.reuse != "repair":
        why_unused = f'reuse="{settings.reuse}" does not use stored chunks'

    segments = Segments(model_store.path, runtime.backend.dtype_name, store.quota)
    saved = SavedPrefixes(model.encoder, store, segments) if settings.reuse == "exact" else None
    prefixes = PrefixCache(store, 0 if settings.reuse == "off" else half_memory, saved)

    rates, rough_cost = runtime.backend.rates, runtime.backend.rough_cost
    planner = Planner(model.encoder, components.repair_policy, rates, rough_cost)
    chunks = ChunkCache(store, model_store, why_unused, rates)
    return Prefiller(prefixes, chunks, planner, calibration.note, runtime.aside)
