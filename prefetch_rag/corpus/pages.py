"""The title and text of HTML, DOCX and PDF files. Headings, lists and tables become Markdown."""

import copy
import io
import logging
import re
import unicodedata
import warnings
import zipfile
from pathlib import Path

import mammoth
from bs4 import BeautifulSoup, Tag, XMLParsedAsHTMLWarning
from chardet import EncodingEra
from markdownify import MarkdownConverter
from pypdf import PdfReader

from prefetch_rag.corpus.files import read_bytes, read_text, unix_lines
from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)

# A parsed tree takes tens of times the memory of its markup.
MAX_MARKUP_MB = 64
# markdownify counts the items before each one anew.
MAX_NUMBERED = 2000
MAX_COLUMNS = 1000
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_TEXT_PARTS = {"oMath": "equations", "fldSimple": "fields"}
_UNSEEN = ("title", "script", "style", "template", "noscript", "svg")
_BLOCKS = ("address", "aside", "center", "details", "figure", "footer", "form", "header", "main")
_AS_MARKDOWN = MarkdownConverter(
    heading_style="atx",
    strip=["a", "img", "video", "b", "strong", "i", "em"],
    escape_asterisks=False,
    escape_underscores=False,
    table_infer_header=True,
    sub_symbol="~",  # else 10<sup>6</sup> would read as 106
    sup_symbol="^",
    wrap=True,
    wrap_width=None,
)


def read_html(path: Path) -> tuple[str, str]:
    # A page may name any encoding, however rare.
    title, text = _as_text(read_text(path, MAX_MARKUP_MB, EncodingEra.ALL))
    if not (text or title):
        raise PrefetchRagError(f"{path}: it has no text; if scripts write the page, save it whole")
    return title, text or title


def _as_text(markup: str) -> tuple[str, str]:
    with warnings.catch_warnings(action="ignore", category=XMLParsedAsHTMLWarning):
        page = BeautifulSoup(markup, "lxml", huge_tree=True)
    title = " ".join(page.title.get_text().split()) if page.title else ""
    for tag in page.find_all(_UNSEEN):
        tag.decompose()
    for tag in page.find_all((*_BLOCKS, "nav", "summary")):  # else their words would run together
        tag.name = "div"
    for each in page.find_all("ol"):
        if len(each.contents) > MAX_NUMBERED:
            each.name = "ul"
    for table in page.find_all("table"):
        _fill_merged_cells(table)
    return title, str(_AS_MARKDOWN.convert_soup(page)).strip()


def _fill_merged_cells(table: Tag) -> None:
    """Repeat a cell in each row that it spans, or their other cells would shift to the left."""
    spanning: dict[int, tuple[Tag, int]] = {}
    for row in table.select(":scope > tr, :scope > * > tr") if table.find(rowspan=True) else []:
        cells, column = [cell.extract() for cell in row.find_all(("td", "th"), recursive=False)], 0
        while cells or column in spanning:
            if column in spanning:
                cell, rows = spanning.pop(column)
                cell = copy.copy(cell)
            else:
                rows = _span(cell := cells.pop(0), "rowspan")
            if rows > 1:
                spanning[column] = cell, rows - 1
            row.append(cell)
            column += min(_span(cell, "colspan"), MAX_COLUMNS)


def _span(cell: Tag, name: str) -> int:
    return max(1, int(value)) if (value := str(cell.get(name, ""))).isdecimal() else 1


def read_docx(path: Path) -> tuple[str, str]:
    if (data := read_bytes(path)).startswith(_OLD_OFFICE):
        raise PrefetchRagError(f"{path}: it has a password, or is an old .doc file")
    parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
    markup = sum(part.file_size for part in parts if "/media/" not in part.filename)
    if markup > MAX_MARKUP_MB * 2**20:
        raise PrefetchRagError(f"{path}: it unpacks to more than {MAX_MARKUP_MB} MB; split it")
    page = mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda _: [])
    if lost := {name for it in page.messages for name in _TEXT_PARTS if name in it.message}:
        logger.warning(
            "%s: its %s are not read",
            path,
            " and ".join(map(_TEXT_PARTS.__getitem__, sorted(lost))),
        )
    if not (text := _as_text(f"<body>{page.value}</body>")[1]):
        raise PrefetchRagError(f"{path}: it has no text")
    return "", text


def read_pdf(path: Path) -> tuple[str, str]:
    pdf = PdfReader(io.BytesIO(read_bytes(path)))
    if pdf.is_encrypted and not pdf.decrypt(""):
        raise PrefetchRagError(f"{path}: it has a password")
    texts = [page.extract_text().replace("\0", "").strip() for page in pdf.pages]
    if not any(texts):
        raise PrefetchRagError(f"{path}: it has no text; if it was scanned, run OCR on it first")
    if blank := [str(number) for number, text in enumerate(texts, start=1) if not text]:
        pages = ", ".join(blank[:10]) + ", ..." * (len(blank) > 10)
        logger.warning("%s: these pages have no text, and may be scans: %s", path, pages)
    return "", _without_ligatures(unix_lines("\n\n".join(filter(None, texts))))


def _without_ligatures(text: str) -> str:
    return re.sub("[\ufb00-\ufb06]", lambda it: unicodedata.normalize("NFKC", it[0]), text)
