"""Which files can be read as documents, and by what."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from prefetch_rag.chunk import well_formed
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import read_text
from prefetch_rag.corpus.listing import as_text
from prefetch_rag.corpus.pages import read_docx, read_html, read_pdf
from prefetch_rag.corpus.records import as_document, read_records
from prefetch_rag.corpus.tables import read_table
from prefetch_rag.errors import PrefetchRagError, describe

KINDS = "only text, Markdown, HTML, PDF, DOCX, CSV and JSONL are read"
TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}


def _id_of(path: Path) -> str:
    return as_text(path.resolve())


def _whole(read: Callable[[Path], tuple[str, str]]) -> Callable[[Path], list[Document]]:
    """For a kind of file that is one document, with a title and a text."""
    return lambda path: [Document(_id_of(path), *map(well_formed, read(path)))]


_READERS: dict[str, Callable[[Path], list[Document]]] = {
    **dict.fromkeys(("", *TEXT_SUFFIXES), _whole(lambda path: ("", read_text(path)))),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _whole(read_html)),
    **dict.fromkeys((".csv", ".tsv"), lambda path: read_table(path, _id_of(path))),
    **dict.fromkeys((".jsonl", ".ndjson"), partial(read_records, parse=as_document)),
    ".pdf": _whole(read_pdf),
    ".docx": _whole(read_docx),
}


def is_readable_kind(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_file(path: Path) -> list[Document]:
    if not is_readable_kind(path):
        raise PrefetchRagError(f"{path}: {KINDS}, not {path.suffix}")
    try:
        return _READERS[path.suffix.lower()](path)
    except PrefetchRagError:
        raise
    except Exception as error:  # parsers raise anything on a damaged file
        kind = path.suffix[1:].upper()
        raise PrefetchRagError(f"{path}: damaged, or not {kind} ({describe(error)})") from error
