"""A PDF file is read as Markdown, with its headings, its tables and the values of its form."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from ctypes import POINTER, cast, create_string_buffer
from pathlib import Path
from typing import Any

import pypdfium2
import regex
from pypdfium2 import raw

from prefetch_rag.corpus.files import read_bytes
from prefetch_rag.corpus.outline import HEADING_CHARACTERS
from prefetch_rag.corpus.pdf.direction import reads_leftwards
from prefetch_rag.corpus.pdf.grids import grids_on
from prefetch_rag.corpus.pdf.layout import Paragraph, Table, blocks_of
from prefetch_rag.corpus.pdf.words import words_by_angle
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.util.words import UNSPACED

logger = logging.getLogger(__name__)

# A heading is at least this much larger than the text, or else it is bold.
HEADING_SIZE = 1.15
_BROKEN_WORD = regex.compile(r"(?<!\w)(\w+)[-\xad\u2010](?:\r|\n|\n\n(?=\p{Ll}+[,.]? ))(?=(\w+))")
# These line breaks leave no space: one in a script that has none, and one after a dash.
_NO_SPACE = regex.compile(
    rf"(?<=[{UNSPACED}\u3001\u3002\uff0c])\r(?=[{UNSPACED}])|(?<=\S[\u2013\u2014])\r"
)
# A sentence may go on in the next column, or on the next page.
_CONTINUED = regex.compile(r"(?m)\n\n(?=\p{Ll}.{30})(?<=^[^#|\n].{30,}[\p{L},]\n\n)")
_DOT_LEADER = regex.compile(r"\.(?: ?\.){5,}")
_LIGATURES = regex.compile("[\ufb00-\ufdff\ufe70-\ufefc]")


def read_pdf(path: Path) -> tuple[str, str]:
    try:
        with closing(pypdfium2.PdfDocument(read_bytes(path))) as pdf:
            pdf.init_forms()
            pages = [_read_page(page) for page in pdf]
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise PrefetchRagError(f"{path}: it has a password") from error
        raise
    if not any(pages):
        raise PrefetchRagError(f"{path}: it has no text; if it was scanned, run OCR on it first")
    if blank := [str(number) for number, page in enumerate(pages, start=1) if not page]:
        numbers = ", ".join(blank[:10]) + ", ..." * (len(blank) > 10)
        logger.warning("%s: these pages have no text, and may be scans: %s", path, numbers)
    text = "\n\n".join(_as_markdown([block for page in pages for block in page]))
    return "", _unwrapped(_LIGATURES.sub(lambda it: unicodedata.normalize("NFKC", it[0]), text))


def _read_page(page: Any) -> list[Paragraph | Table]:
    with closing(page):
        groups = sorted(words_by_angle(page).items(), key=lambda group: -len(group[1]))
        return [
            *(
                block
                for angle, words in groups
                for block in blocks_of(words, () if angle % 90 else grids_on(page, angle))
            ),
            *(Paragraph(text, 0, False) for text in _typed_on(page)),
        ]


def _typed_on(page: Any) -> Iterator[str]:
    """Yield the filled fields of a form, each behind its name, and the text of typed notes."""
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        note, form = raw.FPDFPage_GetAnnot(page, at), page.formenv
        if (kind := raw.FPDFAnnot_GetSubtype(note)) == raw.FPDF_ANNOT_FREETEXT:
            yield _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET and form:
            name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, note)
            value = _string(raw.FPDFAnnot_GetFormFieldValue, form, note)
            if raw.FPDFAnnot_GetFormFieldType(form, note) == raw.FPDF_FORMFIELD_CHECKBOX:
                value = "[x]" if raw.FPDFAnnot_IsChecked(form, note) else "[ ]"
            if value:
                yield f"{name or _string(raw.FPDFAnnot_GetFormFieldName, form, note)}: {value}"
        raw.FPDFPage_CloseAnnot(note)


def _string(function: Any, *arguments: Any) -> str:
    buffer = create_string_buffer(size := function(*arguments, None, 0))
    function(*arguments, cast(buffer, POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _as_markdown(blocks: list[Paragraph | Table]) -> Iterator[str]:
    paragraphs, sizes = [it for it in blocks if isinstance(it, Paragraph)], Counter[float]()
    for each in paragraphs:
        sizes[each.size] += len(each.text)
    body = max(sizes, key=sizes.__getitem__, default=0)

    def is_heading(it: Paragraph) -> bool:
        is_brief = len(it.text) < HEADING_CHARACTERS and regex.search(r"\p{L}{2}", it.text)
        stands_out = it.size > HEADING_SIZE * body or (it.is_bold and it.size >= body)
        return bool(body and is_brief and stands_out and it.text[-1] not in ",;:")

    levels = sorted({round(it.size) for it in paragraphs if is_heading(it)}, reverse=True)
    for block in blocks:
        if not isinstance(block, Paragraph):
            step = -1 if reads_leftwards(" ".join(block[0])) else 1
            rows = [block[0], ["---"] * len(block[0]), *block[1:]]
            cells = ([it.replace("|", r"\|") for it in row[::step]] for row in rows)
            yield "\n".join(f"| {' | '.join(row)} |".replace("\n", "\r") for row in cells)
        elif is_heading(block):
            level = min(levels.index(round(block.size)) + 1, 6)
            yield f"{'#' * level} {block.text}".replace("\n", "\r")
        else:  # A comment in a listing must not become a heading.
            yield regex.sub(r"(?m)^(?=#+ )", r"\\", block.text)


def _unwrapped(text: str) -> str:
    """Join the lines that the page's width broke, and the words that it parted."""
    compounds = {it.casefold() for it in regex.findall(r"(?<!\w)(?=(\w+-\w+))", text)}

    def first_half(match: regex.Match[str]) -> str:
        """Keep the hyphen, unless it only parted syllables."""
        left, right = match.groups()
        is_name = right[0].isupper() and not left.isupper()
        is_compound = text[match.start() - 1] == "-" or f"{left}-{right}".casefold() in compounds
        is_number = left[-1].isdigit() or right[0].isdigit()
        return left + "-" * (is_name or is_compound or is_number)

    joined = _NO_SPACE.sub("", _BROKEN_WORD.sub(first_half, _DOT_LEADER.sub("...", text)))
    return _CONTINUED.sub(" ", regex.sub(r"\r(?=[•◦▪])", "\n", joined).replace("\r", " "))
