"""PDF files. xberg finds their columns, tables and form values; PDFium checks its words."""

import logging
import re
import sys
import unicodedata
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2

from prefetch_rag.corpus.columns import Table, tables_with_gaps, with_tables
from prefetch_rag.corpus.converting import convert, text_of
from prefetch_rag.corpus.files import read_bytes
from prefetch_rag.corpus.spelling import printed_text, respelled
from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)


def read_pdf(path: Path) -> tuple[str, str]:
    data = read_bytes(path)
    try:
        with closing(pypdfium2.PdfDocument(data)) as pdf:
            pages = [_read_page(page) for page in pdf]
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise PrefetchRagError(f"{path}: it has a password") from error
        raise
    converted = convert(path, data)
    if not (text := _plain(_with_fields(text_of(converted), converted.form_fields or []))):
        raise PrefetchRagError(f"{path}: it has no text; if it was scanned, run OCR on it first")
    if blank := [str(number) for number, (page, _) in enumerate(pages, start=1) if not page]:
        numbers = ", ".join(blank[:10]) + ", ..." * (len(blank) > 10)
        logger.warning("%s: these pages have no text, and may be scans: %s", path, numbers)
    text = with_tables(text, [table for _, tables in pages for table in tables])
    return "", respelled(text, _plain("\n".join(page for page, _ in pages)))


def _read_page(page: Any) -> tuple[str, list[Table]]:
    with closing(page), closing(page.get_textpage()) as glyphs:
        # One by one, so that a character's place in the text is its index.
        codes = (
            pypdfium2.raw.FPDFText_GetUnicode(glyphs, at) for at in range(glyphs.count_chars())
        )
        text = "".join(chr(min(code, sys.maxunicode)) for code in codes)
        tables = [
            [[_plain(it) for it in row] for row in table]
            for table in tables_with_gaps(glyphs, text)
        ]
        return printed_text(glyphs, text).strip(), tables


def _with_fields(text: str, fields: list[Any]) -> str:
    """xberg writes some of a form's values without their names."""
    written = set(text.split("\n"))
    lines = (f"{it.tooltip or it.name}: {it.value}" for it in fields if it.value)
    return "\n\n".join([text, *(line for line in lines if line not in written)]).strip()


def _plain(text: str) -> str:
    """Without ligatures."""
    text = text.replace("\0", "")
    return re.sub("[\ufb00-\ufb06]", lambda it: unicodedata.normalize("NFKC", it[0]), text)
