"""openpyxl reads XLSX files, and each row of a sheet becomes a document."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.worksheet.cell_range import CellRange

from prefetch_rag.corpus.archives import open_archive, repacked, xml_of
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import MAX_CELLS
from prefetch_rag.corpus.number_formats import as_shown
from prefetch_rag.corpus.rows import as_documents
from prefetch_rag.errors import PrefetchRagError

# These parts hold no cells, and openpyxl gives up on a workbook if one of them is odd.
_UNREAD = ("/drawing", "/pivotTable", "/comments")
_RANGE = re.compile(rb"(?:mergeCell|hyperlink)\s[^>]*?\bref=[\"']([A-Z]+\d+:[A-Z]+\d+)")


def read_workbook(path: Path, name: str) -> list[Document]:
    archive = open_archive(path)
    links = {it: xml_of(archive, it) for it in archive.namelist() if "sheets/_rels/sheet" in it}
    for link in [link for part in links.values() for link in part]:
        if link.get("Type", "").endswith(_UNREAD):
            link.getparent().remove(link)
    data = repacked(archive, links)
    # openpyxl makes an object for every cell of these ranges.
    sizes = (CellRange(it.decode()).size for it in _RANGE.findall(data))
    _check_size(path, sum(size["rows"] * size["columns"] for size in sizes))
    with warnings.catch_warnings(action="ignore"):  # It warns of each feature that it leaves out.
        book = openpyxl.load_workbook(
            io.BytesIO(data), data_only=True, rich_text=True, keep_links=False
        )
    documents = []
    for sheet in book.worksheets:
        shown, bold = _shown_cells(sheet)
        columns = sorted({column for row in shown.values() for column in row})
        _check_size(path, len(shown) * len(columns))
        rows = list(_with_blank_rows(sorted(shown)))
        table = ([shown[row].get(column, "") for column in columns] for row in rows)
        is_bold = {at for at, row in enumerate(rows) if row in bold}
        documents += as_documents(table, f"{name}#{sheet.title}", sheet.title, is_bold)
    return documents


def _check_size(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise PrefetchRagError(f"{path}: it has more than {MAX_CELLS:,} cells; split it")


def _shown_cells(sheet: Any) -> tuple[defaultdict[int, dict[int, str]], set[int]]:
    """Return the text of each cell by its row and column, and the rows that are all bold."""
    shown: defaultdict[int, dict[int, str]] = defaultdict(dict)
    plain = set()
    # `iter_rows` would fill in every cell up to the farthest one that has a style.
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None and (text := _text(cell).strip()):
            shown[row][column] = text
            if not cell.font.b:
                plain.add(row)
    for span in sheet.merged_cells.ranges:
        if text := shown.get(span.min_row, {}).get(span.min_col, ""):
            for row in range(span.min_row, span.max_row + 1):
                if shown.get(row, {}).keys() - {span.min_col}:  # Otherwise it is a title.
                    shown[row].update(dict.fromkeys(range(span.min_col, span.max_col + 1), text))
    return shown, shown.keys() - plain


def _text(cell: Any) -> str:
    if not isinstance(cell.value, CellRichText):
        return as_shown(cell.value, cell.number_format)
    # Without the marks, 10⁶ would read as 106.
    return "".join(
        f"^{run}^"
        if isinstance(run, TextBlock) and run.font.vertAlign == "superscript"
        else str(run)
        for run in cell.value
    )


def _with_blank_rows(rows: list[int]) -> Iterator[int]:
    """Yield these rows, and one blank row for each gap between them."""
    for before, row in zip([0, *rows], rows, strict=False):
        yield from range(max(before + 1, row - 1), row + 1)
