"""CSV files. Each row is a document, in which every value stands behind its column's name."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path

from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.decoding import MAX_FILE_MB, read_text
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
    # Tabs come without quoting as often as with it. Elsewhere an open quote would swallow rows.
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=separator != "\t"
    )
    start = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: a quote is not closed, or text follows it") from error


def _separator(sample: str) -> str:
    """The one that gives the most rows the same number of columns. Any other leaves one column."""

    def agreement(separator: str) -> float:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(_rows(sample, separator), SAMPLE_ROWS))
        if not rows or [cell.casefold() for cell in rows[0]] == ["text"]:
            return 0
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0) - 0.1 * len(widths)

    best = max(SEPARATORS, key=agreement)
    return best if agreement(best) > 0 else "\t"


def _documents(rows: Iterator[list[str]], name: str) -> list[Document]:
    first = list(islice(rows, SAMPLE_ROWS))
    filled = [sum(map(bool, row)) for row in first]
    # Above the header there may be a title, in rows of one cell.
    at = next((at for at, count in enumerate(filled) if count > 1), 0)
    if len(first) - at < 2:
        return [Document(name, "", "\n".join(", ".join(filter(None, row)) for row in first))]
    title, header = " ".join(filter(None, chain(*first[:at]))), first[at]
    return [_document(header, row, title, name) for row in chain(first[at + 1 :], rows)]


def _document(header: list[str], row: list[str], title: str, name: str) -> Document:
    cells = [(column, cell) for column, cell in zip_longest(header, row, fillvalue="") if cell]
    columns = {column.casefold() for column in header if column}
    if "text" in columns and columns <= _RECORD and all(column for column, _ in cells):
        return as_document({"text": ""} | {column.casefold(): cell for column, cell in cells})
    text = "\n".join(f"{column}: {cell}" if column else cell for column, cell in cells)
    # By its content, so that a new row above it changes nothing.
    return Document(f"{name}#{content_hash(text)[:16]}", title, text)
