"""A page's words are gathered into paragraphs and tables, in reading order.

Most programs draw text in the order in which it is read, so that order is kept unless the places
of the lines show that it is wrong.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise
from statistics import median
from typing import NamedTuple

from prefetch_rag.corpus.pdf.direction import reads_leftwards
from prefetch_rag.corpus.pdf.grids import Grid
from prefetch_rag.corpus.pdf.words import Line, Word, cells_of, lines_of, text_of

MIN_ROWS = MIN_COLUMNS = 3
MAX_COLUMNS, MAX_STACKS = 100, 200
# The lines of a column of prose usually have at least this many characters, and this width.
PROSE, MIN_COLUMN_EMS = 25, 10


class Paragraph(NamedTuple):
    text: str
    """A line that the page's width broke ends in a carriage return, and any other in a newline."""
    size: float
    is_bold: bool


Table = list[list[str]]


def blocks_of(words: list[Word], grids: Iterable[Grid]) -> Iterator[Paragraph | Table]:
    lines, tables = lines_of(words), dict[int, Table]()
    for grid in grids:
        inside = [line for line in lines if id(line) not in tables and grid.holds(line)]
        if table := grid.table(inside):  # It takes the place of its first line.
            tables[id(inside[0])] = table
            taken = set(map(id, inside[1:]))
            lines = [line for line in lines if id(line) not in taken]
    for key, run in groupby(_in_order(lines, tables), lambda it: id(it) * (id(it) in tables)):
        yield from [tables[key]] if key else _without_rules(list(run))


def _baseline(line: Line) -> float:
    return max(line, key=lambda word: word.size).baseline


def _length(line: Line) -> int:
    return sum(len(word.glyphs) + 1 for word in line)


def _in_order(lines: list[Line], tables: dict[int, Table]) -> Iterator[Line]:
    """Reorder stacks, which are runs of lines that go down the page."""
    rises = (at for at, (a, b) in enumerate(pairwise(lines), 1) if _baseline(b) > _baseline(a))
    drawn = [lines[start:end] for start, end in pairwise([0, *rises, len(lines)])]
    if len(drawn) > MAX_STACKS:
        return iter(lines)
    stacks: list[list[Line]] = []
    at_height: dict[int, Line] = {}
    for before, stack in zip([[], *drawn], drawn, strict=False):
        # Short lines at the heights of earlier ones are a form's values, or a table's next column.
        beside = [it for it in stack if before and _baseline(it) > _baseline(before[-1]) - 1]
        pairs = [
            (line, partner)
            for line in beside
            if (partner := at_height.get(round(_baseline(line)))) and id(line) not in tables
            if _length([*cells_of(partner)][-1]) < 2 * PROSE
        ]
        if pairs and len(pairs) >= 0.8 * len(beside) and median(map(_length, beside)) < PROSE:
            for line, partner in pairs:
                partner[:] = sorted(partner + line, key=lambda word: word.left)
            moved = {id(line) for line, _ in pairs}
            stack = [line for line in stack if id(line) not in moved]
        for line in (line for line in stack if id(line) not in tables):
            at_height |= {round(_baseline(line)) + slack: line for slack in (-1, 0, 1)}
        if stack:
            below = (at for at, other in enumerate(stacks) if _is_above(stack, other))
            stacks.insert(next(below, len(stacks)), stack)
    return chain(*stacks)


def _is_above(upper: list[Line], lower: list[Line]) -> bool:
    if _baseline(upper[-1]) <= _baseline(lower[0]):
        return False
    left = max(min(line[0].left for line in each) for each in (upper, lower))
    return left < min(max(line[-1].right for line in each) for each in (upper, lower))


def _without_rules(lines: list[Line]) -> Iterator[Paragraph | Table]:
    """Find the runs of lines whose words stand in columns. The other lines are paragraphs."""
    rows, done, start = [list(cells_of(line)) for line in lines], 0, 0
    while start < len(rows):
        end = last = start + 1
        while len(rows[start]) > 1 and end < len(rows) and _goes_on(rows[last - 1], rows[end]):
            end += 1
            last = end if len(rows[end - 1]) > 1 else last
        # A running head above a table, or a footer below it, stands further off than its rows do.
        drops = [_baseline(a) - _baseline(b) for a, b in pairwise(lines[start:last])]
        if len(drops) >= MIN_ROWS:
            start += drops[0] > 2 * median(drops)
            last -= drops[-1] > 2 * median(drops)
        if last - start >= MIN_ROWS and (columns := _columns(rows[start:last])):
            is_prose = all(median(map(_length, each.values())) >= PROSE for each in columns)
            if is_prose or len(columns) >= MIN_COLUMNS:
                yield from _paragraphs(lines[done:start])
                done = last
            if is_prose:
                step = -1 if reads_leftwards(text_of(lines[start])) else 1
                yield from _paragraphs([it for each in columns[::step] for it in each.values()])
            elif len(columns) >= MIN_COLUMNS:
                yield [
                    [text_of(each[at]) if at in each else "" for each in columns]
                    for at in range(last - start)
                ]
        start = last
    yield from _paragraphs(lines[done:])


def _goes_on(above: list[Line], row: list[Line]) -> bool:
    """Say whether a row may be in the same table. One cell may, if it leaves some columns empty."""
    size, size_above = row[0][0].size, max(cell[0].size for cell in above)
    drop = (_baseline(above[0]) - _baseline(row[0])) / size
    is_short = row[0][-1].right < above[-1][0].left or row[0][0].left > above[0][-1].right
    return 0 < drop < 5 and size < 1.15 * size_above and (len(row) > 1 or is_short)


def _columns(rows: list[list[Line]]) -> list[dict[int, Line]]:
    """Return each column's cells by their row, or nothing if the cells do not stand in columns."""
    spans: list[tuple[float, float]] = []
    extents = ((cell[0].left, cell[-1].right) for row in rows if len(row) > 1 for cell in row)
    # The narrowest come first, so that a cell that spans columns does not make them one.
    for left, right in sorted(extents, key=lambda it: it[1] - it[0]):
        met = [at for at, span in enumerate(spans) if left < span[1] and span[0] < right]
        if len(met) == 1:
            spans[met[0]] = min(left, spans[met[0]][0]), max(right, spans[met[0]][1])
        elif not met:
            spans.append((left, right))
        if len(spans) > MAX_COLUMNS:
            return []
    widest = max(map(len, rows))
    if not widest <= len(spans) <= 1.5 * widest:  # Each row may leave some cells empty.
        return []
    columns: defaultdict[tuple[float, float], dict[int, Line]] = defaultdict(dict)
    for at, row in enumerate(rows):
        for cell in row:
            homes = [[it for it in spans if w.left < it[1] and it[0] < w.right] for w in cell]
            first = min((it for it in spans if cell[0].left < it[1]), default=max(spans))
            # Wide figures may stand as close as words do, and still each in its own column.
            is_parted = all(len(each) == 1 for each in homes) and len(row) > 1
            for word, own in zip(cell, homes, strict=True):
                columns[own[0] if is_parted else first].setdefault(at, []).append(word)
    return [columns[span] for span in sorted(columns)]


def _paragraphs(lines: list[Line]) -> Iterator[Paragraph]:
    if not lines:
        return
    sizes = [median(word.size for word in line for _ in word.glyphs) for line in lines]
    bold = [_length([it for it in line if it.is_bold]) > 0.7 * _length(line) for line in lines]
    drops = [0.0, *(_baseline(a) - _baseline(b) for a, b in pairwise(lines))]
    usual = median(drops[1:] or drops)
    starts = (
        at
        for at in range(1, len(lines))
        if not 0 < drops[at] < max(1.4 * sizes[at], min(1.15 * usual, 2.4 * sizes[at]))
        or abs(sizes[at] - sizes[at - 1]) > 0.08 * sizes[at]
        or bold[at] != bold[at - 1]
    )
    for start, end in pairwise([0, *starts, len(lines)]):
        own = lines[start:end]
        widths = [line[-1].right - line[0].left for line in own]
        full = max(0.85 * max(widths), MIN_COLUMN_EMS * sizes[start])
        ends = ["\r" if width > full else "\n" for width in widths]
        text = "".join(text_of(line) + each for line, each in zip(own, ends, strict=True))
        yield Paragraph(text[:-1], round(sizes[start], 1), bold[start])
