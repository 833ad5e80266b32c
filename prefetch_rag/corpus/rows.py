"""A table's rows become documents, in which every value stands behind its column's name."""

import logging
from collections.abc import Container, Iterable, Iterator
from itertools import chain, pairwise, zip_longest

from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.headers import (
    MAX_HEADER_ROWS,
    Row,
    column_names,
    header_rows,
    heads_another_table,
    words_among_numbers,
)
from prefetch_rag.corpus.records import as_document

logger = logging.getLogger(__name__)

SAMPLE_ROWS, NEARBY_ROWS = 100, 20
_RECORD = {"id", "title", "text"}


def as_documents(
    grid: Iterable[Row], name: str, caption: str = "", bold: Container[int] = ()
) -> list[Document]:
    """Read the tables in a grid. `bold` has the places of the rows that are set in bold."""
    return [
        document
        for at, table in enumerate(_tables(grid, bold))
        for document in _documents(table, f"{name}#{at + 1}" if at else name, caption)
    ]


def _tables(grid: Iterable[Row], bold: Container[int]) -> Iterator[list[Row]]:
    """Split a grid at each blank row that a new header follows."""
    rows: list[Row] = []
    gaps, strong = dict[int, None](), set()
    for at, row in enumerate(grid):
        if not any(row := [cell.strip() for cell in row]):
            gaps[len(rows)] = None
        elif any(cell.strip("-") for cell in row):  # A row of dashes is only a rule.
            strong |= {len(rows)} if at in bold else set()
            rows.append(row)
    start, title = 0, None
    for gap, end in pairwise([*gaps, len(rows)]):
        title = gap if title is None else title
        early = range(gap, min(end, gap + MAX_HEADER_ROWS))
        if (head := next((at for at in early if sum(map(bool, rows[at])) > 1), None)) is None:
            continue  # These rows may be the title of what follows the next gap.
        above, below = rows[start : min(title, start + NEARBY_ROWS)], rows[head + 1 : end]
        is_bold = head in strong and head + 1 not in strong
        if below and heads_another_table(rows[head], above, below[:NEARBY_ROWS], is_bold):
            yield rows[start:title]
            start = title
        title = None
    yield rows[start:]


def _documents(rows: list[Row], name: str, caption: str) -> list[Document]:
    span = header_rows(rows[:SAMPLE_ROWS])
    if len(rows) <= span.stop:
        text = "\n".join(", ".join(filter(None, row)) for row in rows)
        return [Document(name, caption, text)] if text else []
    title = " ".join(filter(None, chain([caption], *rows[: span.start])))
    header, body = column_names(rows[span.start : span.stop]), rows[span.stop :]
    if len(span) > 1:
        logger.warning("%s: %d rows were read as the header: %.200s", name, len(span), header)
    elif words := words_among_numbers(body[0], body[1:SAMPLE_ROWS]):
        logger.warning(
            "%s: the row with %.50r was read as data; if it is part of the header, join the two",
            *(name, words[0]),
        )
    return [_document(header, row, title, name) for row in body]


def _document(header: Row, row: Row, title: str, name: str) -> Document:
    cells = [(column, cell) for column, cell in zip_longest(header, row, fillvalue="") if cell]
    fields = {column.casefold(): cell for column, cell in cells}
    if "text" in fields and fields.keys() <= _RECORD:
        return as_document(fields)
    text = "\n".join(f"{column}: {cell}" if column else cell for column, cell in cells)
    # The id comes from the content, so that a new row above this one changes nothing.
    return Document(f"{name}#{content_hash(text)[:16]}", title, text)
