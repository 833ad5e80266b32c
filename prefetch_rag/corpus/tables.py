"""CSV files. Each row is a document, in which every value stands behind its column's name."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import MAX_FILE_MB, read_text
from prefetch_rag.corpus.records import as_document
from prefetch_rag.errors import PrefetchRagError

SEPARATORS = "\t;,|"
SAMPLE_ROWS = 100
SAMPLE_CHARACTERS = 2**20
_RECORD = {"id", "title", "text"}


def read_table(path: Path, name: str) -> list[Document]:
    text = read_text(path)
    limit = csv.field_size_limit(MAX_FILE_MB * 2**20)
    try:
        if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's
            return _documents(_rows(text[hint.end() :], hint[1]), name)
        return _documents(_rows(text, _separator(text[:SAMPLE_CHARACTERS])), name)
    except csv.Error as error:
        raise PrefetchRagError(f"{path}, {error}") from error
    finally:
        csv.field_size_limit(limit)


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    quote = None if separator == "\t" and not _is_quoted(text) else '"'
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True, quotechar=quote
    )
    start = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: a quote is not closed, or text follows it") from error


def _is_quoted(text: str) -> bool:
    """Tabs come without quoting as often as with it. Then a quote is a character like any other."""
    try:
        deque(csv.reader(io.StringIO(text), delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _separator(sample: str) -> str:
    best = max(SEPARATORS, key=lambda each: pattern_score(sample, SimpleDialect(each, '"', "")))
    return "\t" if _is_one_column(sample, best) else best


def _is_one_column(sample: str, separator: str) -> bool:
    """A list needs no quotes, so a comma in a few of its rows is only text."""
    rows = list(
        islice(filter(None, csv.reader(io.StringIO(sample), delimiter=separator)), SAMPLE_ROWS)
    )
    is_text = bool(rows) and [cell.strip().casefold() for cell in rows[0]] == ["text"]
    return is_text or 3 * sum(len(row) > 1 for row in rows) < len(rows)


def _header_row(rows: list[list[str]]) -> int:
    """Above it there may be a title and notes, which fill fewer cells than the rows do."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = mode([count for count in reversed(filled) if count > 1] or [0])
    for at, (row, count) in enumerate(zip(rows, filled, strict=True)):
        if count > 1 and (count >= usual or (len(row) >= usual and 2 * count >= usual)):
            return at
    return 0


def _documents(rows: Iterator[list[str]], name: str) -> list[Document]:
    at = _header_row(first := list(islice(rows, SAMPLE_ROWS)))
    if len(first) - at < 2:
        return [Document(name, "", "\n".join(", ".join(filter(None, row)) for row in first))]
    title, header = " ".join(filter(None, chain(*first[:at]))), first[at]
    return [_document(header, row, title, name) for row in chain(first[at + 1 :], rows)]


def _document(header: list[str], row: list[str], title: str, name: str) -> Document:
    cells = [(column, cell) for column, cell in zip_longest(header, row, fillvalue="") if cell]
    fields = {column.casefold(): cell for column, cell in cells}
    if "text" in fields and fields.keys() <= _RECORD:
        return as_document(fields)
    text = "\n".join(f"{column}: {cell}" if column else cell for column, cell in cells)
    # By its content, so that a new row above it changes nothing.
    return Document(f"{name}#{content_hash(text)[:16]}", title, text)
