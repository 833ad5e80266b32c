"""CSV files are read however their cells are separated and quoted."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import MAX_FILE_MB, read_text
from prefetch_rag.corpus.rows import SAMPLE_ROWS, as_documents
from prefetch_rag.errors import PrefetchRagError

SEPARATORS = "\t;,|"
SAMPLE_CHARACTERS = 2**20


def read_table(path: Path, name: str) -> list[Document]:
    text = read_text(path)
    limit = csv.field_size_limit(MAX_FILE_MB * 2**20)
    try:
        if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel reads and writes this hint.
            return as_documents(_rows(text[hint.end() :], hint[1]), name)
        return as_documents(_rows(text, _separator(text[:SAMPLE_CHARACTERS])), name)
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
            yield row
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: a quote is not closed, or text follows it") from error


def _is_quoted(text: str) -> bool:
    """Say whether a TSV file quotes its cells. Many do not, and then a quote is plain text."""
    try:
        deque(csv.reader(io.StringIO(text), delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _separator(sample: str) -> str:
    best = max(SEPARATORS, key=lambda each: pattern_score(sample, SimpleDialect(each, '"', "")))
    return "\t" if _is_one_column(sample, best) else best


def _is_one_column(sample: str, separator: str) -> bool:
    """Say whether a file is a plain list, in which a comma in a few rows is only text."""
    rows = list(
        islice(filter(None, csv.reader(io.StringIO(sample), delimiter=separator)), SAMPLE_ROWS)
    )
    is_text = bool(rows) and [cell.strip().casefold() for cell in rows[0]] == ["text"]
    return is_text or 3 * sum(len(row) > 1 for row in rows) < len(rows)
