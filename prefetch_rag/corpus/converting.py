"""xberg, which converts PDF, XLSX, PPTX, EPUB and notebook files."""

import asyncio
import atexit
import time
from functools import cache
from pathlib import Path
from typing import Any

import xberg

from prefetch_rag.corpus.files import MAX_FILE_MB, MAX_MARKUP_MB
from prefetch_rag.corpus.markup import markdown_of

MAX_CELLS = 5_000_000
_OFFICE = "application/vnd.openxmlformats-officedocument."
_TYPES = {
    ".pptx": _OFFICE + "presentationml.presentation",
    ".xlsx": _OFFICE + "spreadsheetml.sheet",
    ".epub": "application/epub+zip",
    ".ipynb": "application/x-ipynb+json",
    ".pdf": "application/pdf",
}


def convert(path: Path, data: bytes) -> Any:
    is_pdf = path.suffix.lower() == ".pdf"
    config = xberg.ExtractionConfig(
        output_format="html",  # its Markdown joins raised digits to the figure before them
        use_cache=False,
        disable_ocr=True,
        enable_quality_processing=False,
        max_archive_depth=0,
        pages=xberg.PageConfig(extract_pages=path.suffix.lower() in (".pptx", ".xlsx")),
        # In a PDF it guesses what is a running head, and would drop figures with them.
        content_filter=xberg.ContentFilterConfig(
            include_headers=is_pdf,
            include_footers=is_pdf,
            include_footnotes=True,
            strip_repeating_text=False,
        ),
        pdf_options=xberg.PdfConfig(top_margin_fraction=0.0, bottom_margin_fraction=0.0),
        security_limits=xberg.SecurityLimits(
            max_content_size=MAX_FILE_MB * 2**20,
            max_iterations=MAX_MARKUP_MB * 2**20,
            max_table_cells=MAX_CELLS,
        ),
    )
    source = xberg.ExtractInput(kind="bytes", bytes=data, mime_type=_TYPES[path.suffix.lower()])
    _linger_at_exit()
    return asyncio.run(xberg.extract(source, config)).results[0]


@cache
def _linger_at_exit() -> None:
    """xberg's thread is still in Python just after it has answered. An exit then would abort."""
    atexit.register(time.sleep, 0.25)


def text_of(converted: Any) -> str:
    return markdown_of(converted.content)
