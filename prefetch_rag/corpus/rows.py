"""A table's rows as documents, in which every value stands behind its column's name."""

import logging
from collections.abc import Iterable
from itertools import chain, islice, zip_longest

from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.headers import Row, column_names, header_rows, words_among_numbers
from prefetch_rag.corpus.records import as_document

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 100
_RECORD = {"id", "title", "text"}


def as_documents(table: Iterable[Row], name: str, caption: str = "") -> list[Document]:
    # A row of dashes is a rule, or a row of units that has none.
    stripped = ([cell.strip() for cell in row] for row in table)
    rows = (row for row in stripped if any(cell.strip("-") for cell in row))
    span = header_rows(first := list(islice(rows, SAMPLE_ROWS)))
    if len(first) <= span.stop:
        text = "\n".join(", ".join(filter(None, row)) for row in chain(first, rows))
        return [Document(name, caption, text)]
    title = " ".join(filter(None, chain([caption], *first[: span.start])))
    header, body = column_names(first[span.start : span.stop]), first[span.stop :]
    if len(span) > 1:
        logger.warning("%s: %d rows were read as the header: %.200s", name, len(span), header)
    elif words := words_among_numbers(body[0], body[1:]):
        logger.warning(
            "%s: the row with %.50r was read as data; if it is part of the header, join the two",
            *(name, words[0]),
        )
    return [_document(header, row, title, name) for row in chain(body, rows)]


def _document(header: Row, row: Row, title: str, name: str) -> Document:
    cells = [(column, cell) for column, cell in zip_longest(header, row, fillvalue="") if cell]
    fields = {column.casefold(): cell for column, cell in cells}
    if "text" in fields and fields.keys() <= _RECORD:
        return as_document(fields)
    text = "\n".join(f"{column}: {cell}" if column else cell for column, cell in cells)
    # By its content, so that a new row above it changes nothing.
    return Document(f"{name}#{content_hash(text)[:16]}", title, text)
