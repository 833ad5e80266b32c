"""A file's suffix decides which reader it gets."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from prefetch_rag.chunk import well_formed
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import read_text
from prefetch_rag.corpus.listing import as_text
from prefetch_rag.errors import PrefetchRagError, describe, how_to_install

KINDS = (
    "only text, Markdown, HTML, PDF, DOCX, XLSX, PPTX, EPUB, CSV, JSON(L) and notebooks are read"
)
TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}

Reader = Callable[[Path], list[Document]]


def _id_of(path: Path) -> str:
    return as_text(path.resolve())


def _whole(reader: str, may_be_empty: bool = False) -> Reader:
    """Wrap a reader that returns the title and the text of a file that is one document."""

    def read(path: Path) -> list[Document]:
        title, text = map(well_formed, resolve_name(f"{__package__}.{reader}")(path))
        if not (text.strip() or may_be_empty):
            raise PrefetchRagError(f"{path}: it has no text")
        return [Document(_id_of(path), title, text)]

    return read


def _in_rows(reader: str) -> Reader:
    return lambda path: resolve_name(f"{__package__}.{reader}")(path, _id_of(path))


def _read_plain(path: Path) -> list[Document]:
    return [Document(_id_of(path), "", well_formed(read_text(path)))]


# The readers are given by name, so that a parser is imported only when a file needs it.
_READERS: dict[str, Reader] = {
    **dict.fromkeys(("", *TEXT_SUFFIXES), _read_plain),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _whole("pages:read_html")),
    **dict.fromkeys((".csv", ".tsv"), _in_rows("tables:read_table")),
    **dict.fromkeys((".jsonl", ".ndjson"), _in_rows("trees:read_json_lines")),
    ".json": _in_rows("trees:read_json"),
    ".pdf": _whole("pdf.reader:read_pdf"),
    ".docx": _whole("word:read_docx"),
    ".xlsx": _in_rows("sheets:read_workbook"),
    ".pptx": _whole("slides:read_slides"),
    ".epub": _whole("books:read_book"),
    ".ipynb": _whole("notebooks:read_notebook", may_be_empty=True),
}


def is_readable_kind(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_file(path: Path) -> list[Document]:
    if not is_readable_kind(path):
        raise PrefetchRagError(f"{path}: {KINDS}, not {path.suffix}")
    try:
        return _READERS[path.suffix.lower()](path)
    except ModuleNotFoundError as error:
        cause = f"{error.name} is missing: {how_to_install('files')}"
        raise PrefetchRagError(f"{path}: {cause}") from error
    except (PrefetchRagError, ImportError):
        raise
    except Exception as error:  # A parser may raise anything on a damaged file.
        kind = path.suffix[1:].upper()
        raise PrefetchRagError(f"{path}: damaged, or not {kind} ({describe(error)})") from error
