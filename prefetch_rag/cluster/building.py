"""`prebuild` runs on Ray Data. A batch that is built twice does no harm, so Ray may retry any."""

import json
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefetch_rag.chunk import Chunk
from prefetch_rag.cluster.resources import share_of_cluster
from prefetch_rag.config import Settings
from prefetch_rag.engine.facade import Engine
from prefetch_rag.errors import PrefetchRagError, require_extra
from prefetch_rag.model.loading import is_name
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.util.progress import progress
from prefetch_rag.util.urls import is_url

BATCH_CHUNKS = 64
SOURCES = "prefetch_rag_sources"


def is_dataset(value: object) -> bool:
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def prebuild_on_ray(
    engine: Engine, settings: Settings, chunks: Iterable[Chunk] | Any, workers: int | None
) -> BuildReport:
    """Store chunks or a Ray dataset. Without `workers`, each GPU or node gets one worker."""
    require_extra("ray", "ray")
    import ray.data

    if not ray.is_initialized():
        raise PrefetchRagError("prebuild runs on your Ray cluster: call ray.init() first")
    if workers is not None and workers < 1:
        raise PrefetchRagError(f"workers must be at least 1, not {workers}")
    options, since_ns = _portable(settings, engine), time.time_ns()
    dataset: Any = chunks
    batches = None
    if not is_dataset(chunks):
        if not (
            rows := [
                {"id": it.id, "text": it.text, SOURCES: json.dumps(it.sources)} for it in chunks
            ]
        ):
            return BuildReport()
        batches = -(-len(rows) // BATCH_CHUNKS)
        dataset = ray.data.from_items(rows, override_num_blocks=batches)
    elif "text" not in (dataset.columns() or ["text"]):
        raise PrefetchRagError(f'the dataset has no "text" column, only {dataset.columns()}')
    else:
        dataset = dataset.repartition(target_num_rows_per_block=BATCH_CHUNKS)
    engine.upkeep.prebuild([])  # This calibrates the model once, for all the workers.
    nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    workers = workers or int(ray.cluster_resources().get("GPU", nodes))
    reports = dataset.map_batches(
        _Builder,
        batch_size=None,
        batch_format="pyarrow",
        fn_constructor_args=(options, engine.upkeep.model_folder.name, since_ns),
        compute=ray.data.ActorPoolStrategy(size=workers),
        **share_of_cluster(workers, spare_cpus=1),  # Reading the dataset needs a CPU too.
    )
    total = BuildReport()
    with progress("Storing KV, in batches", batches) as advance:
        for row in reports.iter_rows():
            if row["error"]:
                raise PrefetchRagError(f"a worker failed: {row['error']}")
            total._add(BuildReport.model_validate_json(row["report"]))
            advance()
    return total


def _portable(settings: Settings, engine: Engine) -> dict[str, Any]:
    """Return the settings for another process, which has another working folder."""
    names = {"model": settings.model} | (
        {"tokenizer": settings.tokenizer} if settings.tokenizer else {}
    )
    if not all(map(is_name, names.values())):
        raise PrefetchRagError("Ray's workers load the model themselves: give a hub id or a folder")
    names = {key: str(Path(it).resolve()) if Path(it).exists() else it for key, it in names.items()}
    store = settings.store if is_url(settings.store) else str(engine.upkeep.store_path)
    dtype = settings.dtype and str(settings.dtype).removeprefix("torch.")
    # Building takes its calibration from the store, so no worker needs the caller's folder.
    own = {"store": store, "dtype": dtype, "calibration": "fitted"}
    return settings.model_dump(mode="json") | names | own


class _Builder:
    def __init__(self, options: dict[str, Any], model_id: str, since_ns: int) -> None:
        self._engine = Engine(Settings.model_validate(options | {"build_misses": False}))
        self._model_id = model_id
        self._since_ns = since_ns

    def __call__(self, batch: Any) -> dict[str, list[str]]:
        try:
            return {"report": [self._build(batch.to_pylist()).model_dump_json()], "error": [""]}
        except PrefetchRagError as error:  # Ray would bury it in a traceback
            return {"report": [""], "error": [str(error)]}

    def _build(self, rows: list[dict[str, Any]]) -> BuildReport:
        if self._engine.upkeep.model_folder.name != self._model_id:
            raise PrefetchRagError("it has another model under the same name")
        if self._engine.upkeep.needs_quick_fit():
            raise PrefetchRagError(
                f"it does not see the store {self._engine.upkeep.store_name}: "
                f"use a URL or a shared disk"
            )
        if not all(isinstance(row["text"], str | None) for row in rows):
            raise PrefetchRagError('the "text" column does not hold strings')
        return self._engine.upkeep.prebuild(map(_as_chunk, rows), since_ns=self._since_ns)


def _as_chunk(row: dict[str, Any]) -> Chunk:
    chunk = Chunk.of(row["text"] or "", None if row.get("id") is None else str(row["id"]))
    return replace(chunk, sources=tuple(json.loads(row.get(SOURCES, "[]"))))
