"""`prefetch-rag index`."""

from pathlib import Path

from filelock import FileLock, Timeout

from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.terminal import warn
from prefetch_rag.config import Settings
from prefetch_rag.corpus.chunking import Passage, split
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import PARTS, STORE, read_manifest
from prefetch_rag.corpus.reading import Document, is_readable_kind, list_files, read_file
from prefetch_rag.engine import Engine
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.escapes import printable
from prefetch_rag.files import make_private_dir
from prefetch_rag.store.keys import ChunkKey


def index_files(paths: list[Path], folder: Path, model: str | None) -> bool:
    """Index what can be read, and name what cannot. Says whether everything could."""
    documents, is_whole = read_documents(paths, [folder / part for part in PARTS])
    manifest = read_manifest(folder)
    model = model or (manifest.model if manifest else DEFAULT_MODEL)
    if Path(model).is_dir():
        model = str(Path(model).resolve())  # `ask` may run from elsewhere
    engine = Engine(Settings(model=model, store=folder / STORE))
    print(printable(add_documents(documents, folder, engine)))
    return is_whole


def read_documents(paths: list[Path], leave_out: list[Path]) -> tuple[list[Document], bool]:
    """Names each file that cannot be read, and says whether there was none."""
    files = list_files(paths, [path.resolve() for path in leave_out])
    others = {file for file in files if file not in paths and not is_readable_kind(file)}
    documents, problems = _read([file for file in files if file not in others])
    if not any(document.text.strip() for document in documents):
        raise PrefetchRagError("; ".join(problems[:3]) or "there is no text in these paths")
    for problem in problems:
        warn(f"error: {problem}")
    for file in sorted(others):
        warn(f"skipped {file}: only text, Markdown and JSONL are read")
    return documents, not problems


def _read(files: list[Path]) -> tuple[list[Document], list[str]]:
    documents: dict[str, Document] = {}
    problems = []
    for file in files:
        try:
            for document in read_file(file):
                if documents.setdefault(document.id, document) != document:
                    problems.append(f"{file}: the id {document.id!r} is taken by another document")
        except PrefetchRagError as error:
            problems.append(str(error))
    return list(documents.values()), problems


def add_documents(documents: list[Document], folder: Path, engine: Engine) -> str:
    """Make the index hold today's text of these documents. Returns a line that sums it up."""
    passages = [passage for document in documents for passage in split(document)]
    make_private_dir(folder)
    try:
        # Embedded Chroma is not safe across processes.
        with FileLock(folder / ".indexing", timeout=0):
            _update(Index.create(folder, engine.name), engine, documents, passages)
            built = engine.prebuild((passage.chunk for passage in passages), len(passages))
    except Timeout:
        raise PrefetchRagError(f"another process is indexing {folder}") from None
    return (
        f"Indexed {len(documents)} documents as {len(passages)} chunks. KV: {built.built} built, "
        f"{built.already_stored} already stored, {len(built.skipped)} skipped."
    )


def _update(
    index: Index, engine: Engine, documents: list[Document], passages: list[Passage]
) -> None:
    before = index.passages_of([document.id for document in documents])
    outdated = [passage.chunk.id for passage in before.difference(passages)]
    engine.store.release(outdated, keep={ChunkKey.of(each.chunk.text) for each in passages})
    index.update(outdated, [passage for passage in passages if passage not in before])
