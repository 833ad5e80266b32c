"""`prefetch-rag index` brings an index and its store up to date with some files."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

from filelock import FileLock, Timeout

from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.llm_options import settings_for
from prefetch_rag.cli.own_ray import running_ray
from prefetch_rag.cli.terminal import warn
from prefetch_rag.cluster.building import prebuild_on_ray
from prefetch_rag.corpus.chunking import Document, Passage, split
from prefetch_rag.corpus.cutting import cutter_for
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.ledger import read_ledger, write_ledger
from prefetch_rag.corpus.manifest import EMBEDDER, LEDGER, PARTS, STORE, Manifest, read_manifest
from prefetch_rag.corpus.scan import Scan
from prefetch_rag.engine.facade import Engine
from prefetch_rag.errors import PrefetchRagError, require_extra
from prefetch_rag.reporting.report import BuildReport
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.origins import Origin
from prefetch_rag.util.files import free_disk, make_private_dir
from prefetch_rag.util.urls import is_url


def index_files(
    paths: list[Path],
    folder: Path,
    model: str | None,
    dtype: str | None,
    chroma: str | None,
    store: str | None,
    workers: int | None,
    allow_empty: bool,
) -> bool:
    """Index what can be read, and name what cannot. Return whether everything could be read."""
    if workers:
        require_extra("ray", "ray")
    with ExitStack() as stack:
        if old := read_manifest(folder):
            stack.enter_context(_only_indexer(folder))
        manifest = _revised(old, model, dtype, chroma, store)
        if old and manifest.chroma and not old.chroma:
            raise PrefetchRagError(f"{folder} has its own Chroma: for a server, make a new index")
        index = Index(folder, manifest, creates=True) if old else None
        held = list(index.everything()) if index is not None else []
        leave_out = [*(folder / part for part in PARTS), Path(manifest.store_for(folder))]
        ledger = read_ledger(folder / LEDGER)
        scan = Scan(paths, leave_out, held, ledger, manifest.embedder, allow_empty)
        is_whole = name_problems(scan, may_be_empty=bool(held))
        settings = settings_for(manifest, folder, {})
        engine = Engine(settings)
        wanted = scan.passages + scan.others
        _announce(engine, wanted, is_local=not is_url(settings.store))
        if not old:
            stack.enter_context(_only_indexer(folder))
        index = Index.create(folder, manifest) if index is None else index.saved()
        if (folder / STORE).resolve() != engine.upkeep.store_path and (folder / STORE).is_dir():
            # The index once used its own store, where removed text must not stay either.
            Store(folder / STORE).release((it.chunk.id for it in set(held) - set(wanted)), set())
        changes = _update(index, engine, held, wanted)
        write_ledger(folder / LEDGER, scan.ledger)

        keys = (ChunkKey.of(each.chunk.text) for each in wanted)
        engine.upkeep.claim(Origin("lasting", f"index {folder.resolve()}"), keys, time.time_ns())
        lacking = engine.upkeep.not_stored([each.chunk for each in wanted])
        if workers and lacking:
            with running_ray():
                built = prebuild_on_ray(engine, settings, lacking, workers)
        else:
            built = engine.upkeep.prebuild(lacking, len(lacking))
    print(_summary(scan.passages, changes, built, len(wanted) - len(lacking)))
    return is_whole


def _announce(engine: Engine, wanted: list[Passage], is_local: bool) -> None:
    """Say what the build will take, and refuse one that cannot fit."""
    stored = engine.upkeep.stored_keys()
    if not (new := [it.chunk for it in wanted if ChunkKey.of(it.chunk.text) not in stored]):
        return
    size, seconds = engine.upkeep.estimate(new)
    needed = f"about {size / 2**20:,.0f} MB"
    if is_local and size > (free := free_disk(engine.upkeep.store_path)):
        raise PrefetchRagError(
            f"the KV of {len(new):,} chunks takes {needed}, but {engine.upkeep.store_name} has "
            f"{free / 2**20:,.0f} MB free: index fewer files, or name another --store"
        )
    warn(f"Storing {len(new):,} chunks will take {needed} and {timedelta(seconds=round(seconds))}.")


def add_documents(documents: list[Document], folder: Path, engine: Engine) -> str:
    """Make an index hold these documents alone, and return a line that sums up the change."""
    cutter = cutter_for(EMBEDDER)
    passages = [passage for document in documents for passage in split(document, cutter)]
    with _only_indexer(folder):
        index = Index.create(folder, Manifest(model=engine.name))
        changes = _update(index, engine, list(index.everything()), passages)
        built = engine.upkeep.prebuild((each.chunk for each in passages), len(passages))
    return _summary(passages, changes, built, 0)


def name_problems(scan: Scan, may_be_empty: bool = False) -> bool:
    """Print what a scan skipped and what it could not read. Return whether it read everything."""
    if count := scan.skipped.total():
        kinds = ", ".join(f"{number} {kind}" for kind, number in scan.skipped.most_common(10))
        warn(f"Skipped {count} file{'s' * (count > 1)} of a kind that is not read: {kinds}.")
    if count := len(scan.outward_links):
        warn(
            f"Skipped {count} link{'s that lead' if count > 1 else ' that leads'} out of the "
            f"folder, such as {min(scan.outward_links)}. Name a link to follow it."
        )
    cannot_fit = not (scan.passages or may_be_empty)
    *first, last = scan.problems or ["there is no text in these paths"]
    for problem in first if cannot_fit else scan.problems:
        warn(f"error: {problem}")
    if cannot_fit:
        raise PrefetchRagError(last)
    return not scan.problems


@contextmanager
def _only_indexer(folder: Path) -> Iterator[None]:
    make_private_dir(folder)
    try:
        held = FileLock(folder / ".indexing").acquire(timeout=0)
    except Timeout:
        raise PrefetchRagError(f"another process is indexing {folder}") from None
    with held:
        yield


def _revised(
    old: Manifest | None,
    model: str | None,
    dtype: str | None,
    chroma: str | None,
    store: str | None,
) -> Manifest:
    """Apply the options to a manifest. Paths become absolute, as `ask` may run elsewhere."""
    manifest = old.model_copy() if old else Manifest(model=DEFAULT_MODEL)
    if model:
        manifest.model = str(Path(model).resolve()) if Path(model).exists() else model
    if dtype or (old and manifest.model != old.model):
        manifest.dtype = None if dtype == "auto" else dtype
    if store:
        manifest.store = store if is_url(store) else str(Path(store).expanduser().resolve())
    if chroma and not old:  # A server may hold many indexes.
        manifest.collection = f"prefetch-rag-{uuid.uuid4().hex}"
    manifest.chroma = chroma or manifest.chroma
    return manifest


def _update(index: Index, engine: Engine, held: list[Passage], wanted: list[Passage]) -> str:
    """Change the store and then Chroma, so that a killed run's successor sees what is outdated."""
    outdated = [passage.chunk.id for passage in set(held).difference(wanted)]
    new = sorted(set(wanted).difference(held), key=lambda passage: passage.chunk.id)
    if outdated:
        engine.upkeep.release(outdated, keep=(each.chunk for each in wanted))
    index.update(outdated, new)
    return f"{len(new)} added, {len(outdated)} removed"


def _summary(passages: list[Passage], changes: str, built: BuildReport, present: int) -> str:
    documents = len({(passage.source, passage.document_id) for passage in passages})
    return (
        f"Indexed {documents} documents as {len(passages)} chunks: {changes}. KV: {built.built} "
        f"built, {built.already_stored + present} already stored, {len(built.skipped)} skipped."
    )
