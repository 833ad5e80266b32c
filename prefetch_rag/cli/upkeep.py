"""`prefetch-rag store` shows, verifies and prunes stored KV."""

import json
from pathlib import Path

from prefetch_rag.corpus.manifest import read_manifest
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.store.folder import Store
from prefetch_rag.store.inspection import Problem, abandoned_files, summarise, verify
from prefetch_rag.store.remote_store import cache_of
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.urls import is_url


def tend_store(
    path: Path | None, check: bool, prune: bool, max_mb: float | None, as_json: bool
) -> bool:
    """Show, check or shrink a store, and say whether it is left without a known problem."""
    manifest = read_manifest(path) if path else None
    place = manifest.store_for(path) if path and manifest else path
    store = Store(cache_of(str(place)) if is_url(place) else place)
    if not store.root.is_dir():
        raise PrefetchRagError(f"there is no store in {store.path}")
    problems: list[Problem] = []
    if check or prune:
        problems = [problem for folder in store.model_folders() for problem in verify(folder)]
    waste = [each.path for each in problems if each.is_waste] + abandoned_files(store.root)
    for file in waste if prune else []:
        file.unlink(missing_ok=True)
    if max_mb is not None:
        store.quota.shrink(max_mb * 2**20, to=max_mb * 2**20)

    deleted = len(waste) * prune + store.quota.evicted
    models = [summarise(folder) for folder in store.model_folders()]
    if as_json:
        found = [each.model_dump(mode="json", exclude={"is_waste"}) for each in problems]
        summary = {"models": [each.model_dump() for each in models], "problems": found}
        print(json.dumps({"path": str(store.path), **summary, "deleted": deleted}))
    else:
        lines = [f"Store: {store.path}"]
        lines += [
            f"{each.model} ({each.name[:8]}): {each.chunks} chunks, {each.prefixes} prefix "
            f"segments, {each.bytes / 2**20:.1f} MB"
            for each in models
        ]
        lines += [f"{each.path.relative_to(store.path)}: {each.reason}" for each in problems]
        lines += [f"Problems found: {len(problems)}"] * (check or prune)
        lines += [f"Files deleted: {deleted}"] * (prune or max_mb is not None)
        print(printable("\n".join(lines)))
    return all(each.is_waste and not each.path.exists() for each in problems)
