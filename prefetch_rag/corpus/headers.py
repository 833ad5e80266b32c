"""These rules tell a table's header from its title and its data."""

import re
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from statistics import mode

MAX_HEADER_ROWS = 4
_NUMBER = re.compile(
    r"[-+\u2212(<>~]?[$€£¥]? ?[-+]?[.,]?\d[\d.,:/'\u2019\s-]*([eE][-+]?\d+)? ?[%$€£)]?"
)
_YEAR = re.compile(r"(19|20)\d\d")
_MISSING = re.compile(
    r"[-\u2013\u2014?.]*|#?n[./]?a\.?|nan|null|none|unknown|missing|tb[acd]|pending", re.I
)
_UNIT = re.compile(
    r"[(\[].*[)\]]|[%$€£°].{0,6}|[kmc\xb5]?[gml]|km/h|m/s|k?wh?|s|ms|eur|usd|gbp", re.I
)

Row = Sequence[str]


def header_rows(rows: Sequence[Row]) -> range:
    start = _fullest_early_row(rows)
    end = start + 1
    while start and end - start < MAX_HEADER_ROWS and _groups(rows[start - 1], rows[start]):
        start -= 1
    while end - start < MAX_HEADER_ROWS and _continues(rows[start:end], rows[end:]):
        end += 1
    return range(start, end)


def column_names(header: Sequence[Row]) -> list[str]:
    """Join a header's rows. A name that spans columns may stand in the first of them alone."""
    names: list[str] = []
    before: Row = ()
    for column in zip_longest(*header, fillvalue=""):
        first = next((at for at, cell in enumerate(column) if cell), 0)
        is_spanned = any(before[first:])  # The name at its left has others below it.
        before = (*before[:first], *column[first:]) if is_spanned else column
        names.append(" ".join(dict.fromkeys(filter(None, before))))
    return names


def words_among_numbers(row: Row, below: Sequence[Row]) -> list[str]:
    """Return the row's cells that are words, in columns that otherwise hold numbers."""
    return [it for it in _above_numbers(row, below) if not (_is_number(it) or _is_missing(it))]


def heads_another_table(
    row: Row, above: Sequence[Row], below: Sequence[Row], is_bold: bool
) -> bool:
    """Say whether a row that follows a blank one is the header of a new table."""
    above = [each for each in above if sum(map(bool, each)) > 1]
    if len(above) < 2 or "number" in map(_kind, row):
        return False
    is_narrower = max(map(_width, above)) < _width(row)
    if is_narrower and len(above) < MAX_HEADER_ROWS and not _names_its_columns(above[0], above[1:]):
        return False  # Those rows are notes above the first table.
    is_other_shape = is_narrower or max(map(_width, [row, *below])) < min(map(_width, above))
    differs = _names_its_columns(row, below) or _names_its_columns(row, above[1:])
    return is_bold or is_other_shape or differs or row == above[0]


def _width(row: Row) -> int:
    return max((at + 1 for at, cell in enumerate(row) if cell), default=0)


def _names_its_columns(row: Row, data: Sequence[Row]) -> bool:
    """Say whether a row differs in kind from every column of data that holds no plain words."""
    kinds = [
        (_kind(cell), found)
        for cell, *column in zip_longest(row, *data, fillvalue="")
        if (found := set(map(_kind, column)) - {""}) and cell and "word" not in found
    ]
    years = sum(own == "year" for own, _ in kinds)
    return bool(kinds) and years != 1 and all(own and own not in found for own, found in kinds)


def _kind(cell: str) -> str:
    if _is_number(cell):
        return "year" if _YEAR.fullmatch(cell) else "number"
    return (
        "" if _is_missing(cell) else "code" if re.fullmatch(r"\S*[\d@]\S*", cell[:99]) else "word"
    )


def _fullest_early_row(rows: Sequence[Row]) -> int:
    """Find the first row below any title and notes, which fill fewer cells than the rest."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = mode([count for count in reversed(filled) if count > 1] or [0])
    for at, (row, count) in enumerate(zip(rows, filled, strict=True)):
        if count > 1 and (count >= usual or (len(row) >= usual and 2 * count >= usual)):
            return at
    return 0


def _groups(upper: Row, lower: Row) -> bool:
    """Say whether a row names groups of columns. A title has its cells together at the left."""
    filled = [at for at, cell in enumerate(upper) if cell]
    is_spread = bool(filled) and filled[-1] >= len(filled)
    return (is_spread and (len(filled) > 1 or len(upper) == len(lower))) or _interlock(upper, lower)


def _interlock(upper: Row, lower: Row) -> bool:
    """Say whether the first column is named in the upper row, and another only in the lower."""
    has_gap = any(below and not above for above, below in zip_longest(upper, lower))
    return has_gap and bool(upper[0]) and not lower[0] and sum(map(bool, upper)) > 1


def _continues(header: Sequence[Row], rest: Sequence[Row]) -> bool:
    if len(rest) < 2:
        return False
    upper, row, below = header[-1], rest[0], rest[1:]
    if any(_is_number(cell) and not _YEAR.fullmatch(cell) for cell in row):
        return False
    over_numbers, words = _above_numbers(row, below), words_among_numbers(row, below)
    lacks_key = row[0] in ("", upper[0]) and all(each[0] for each in below[2:] or below[-1:])
    if any(map(_UNIT.fullmatch, words)) or (words and lacks_key):
        return True
    is_all_words = len(words) == sum(not _is_missing(it) for it in over_numbers)
    if (
        is_all_words
        and len(words) > 1
        and len(below) > 1
        and all(not it[0].isdigit() for it in words)
    ):
        return True
    names = [cell for cell, under in zip_longest(upper, row, fillvalue="") if under]
    spans = sum(bool(left) and right in ("", left) for left, right in pairwise(names))
    return spans > 0 and (lacks_key or bool(words) or (spans > 1 and _repeats(row)))


def _repeats(row: Row) -> bool:
    return len(set(cells := list(filter(None, row)))) < len(cells)


def _above_numbers(row: Row, below: Sequence[Row]) -> list[str]:
    columns = (
        (cell, [it for it in column if not _is_missing(it)])
        for cell, *column in zip_longest(row, *below, fillvalue="")
    )
    return [
        cell
        for cell, values in columns
        if cell not in values or _is_number(cell)
        if 0.8 * len(values) < sum(map(_is_number, values))
    ]


def _is_number(cell: str) -> bool:
    return len(cell) < 50 and bool(_NUMBER.fullmatch(cell))


def _is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))
