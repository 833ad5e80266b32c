"""PPTX, XLSX, EPUB and notebook files."""

import re
from pathlib import Path
from typing import Any

from prefetch_rag.corpus.archives import open_archive, repacked, unpacked, xml_of
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.converting import convert, text_of
from prefetch_rag.corpus.files import read_text
from prefetch_rag.corpus.rows import as_documents
from prefetch_rag.errors import PrefetchRagError

_WITH_RUNS = re.compile(r"ppt/(notesS|s)lides/[^/]+\.xml|xl/(sharedStrings|worksheets/[^/]+)\.xml")
_RAISED = re.compile(rb'superscript|baseline="[1-9]')


def _converted(path: Path) -> Any:
    archive = open_archive(path)
    parts = {
        part.filename: xml_of(archive, part.filename)
        for part in archive.infolist()
        if _WITH_RUNS.fullmatch(part.filename) and _RAISED.search(unpacked(archive, part))
    }
    for part in parts.values():
        _mark_raised_runs(part)
    return convert(path, repacked(archive, parts))


def _mark_raised_runs(part: Any) -> None:
    """xberg would read a cell's 10⁶ as 106."""
    for style in part.iter("{*}rPr"):
        is_raised = style.find("{*}vertAlign[@val='superscript']") is not None
        if is_raised or re.match("[1-9]", style.get("baseline", "")):
            for text in style.itersiblings("{*}t"):
                text.text = f"^{text.text}^" if (text.text or "").strip() else text.text


def read_slides(path: Path) -> tuple[str, str]:
    slides = _converted(path)
    notes = [
        f"## Notes on slide {slide.page_number}\n\n{slide.speaker_notes}"
        for slide in slides.pages or []
        if slide.speaker_notes
    ]
    return "", _not_empty(path, "\n\n".join([text_of(slides), *notes]))


def read_book(path: Path) -> tuple[str, str]:
    book = _converted(path)
    return book.metadata.title or "", _not_empty(path, text_of(book))


def read_notebook(path: Path) -> tuple[str, str]:
    return "", text_of(convert(path, read_text(path).encode()))


def read_workbook(path: Path, name: str) -> list[Document]:
    return [
        document
        for sheet in _converted(path).pages or []
        for table in sheet.tables
        for document in as_documents(table.cells, f"{name}#{sheet.sheet_name}", sheet.sheet_name)
    ]


def _not_empty(path: Path, text: str) -> str:
    if not text.strip():
        raise PrefetchRagError(f"{path}: it has no text")
    return text
