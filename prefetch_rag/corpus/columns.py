"""PDF tables without a grid, which xberg often reads as lines. Then an empty cell would shift the
values after it."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

MIN_ROWS = MIN_COLUMNS = 3
CELL_CHARACTERS = 60
# Of a character's height.
MIN_GAP = 0.7
MAX_TRIES = 50

Table = list[list[str]]


@dataclass
class _Cell:
    left: float
    right: float
    text: str


def tables_with_gaps(glyphs: Any, text: str) -> Iterator[Table]:
    """Of one page: lines whose words stand in columns, and leave some of them empty."""
    run: list[list[_Cell]] = []
    for line in chain((_cells(glyphs, it) for it in re.finditer(r"[^\r\n]+", text)), [[]]):
        is_bare_row = len(line) == 1 and bool(run) and line[0].right < run[0][1].left
        if (len(line) > 1 or is_bare_row) and all(len(it.text) <= CELL_CHARACTERS for it in line):
            run.append(line)
            continue
        while run and len(run[-1]) == 1:
            run.pop()
        if len(run) >= MIN_ROWS and (table := _table(run)):
            yield table
        run = []


def _cells(glyphs: Any, line: re.Match[str]) -> list[_Cell]:
    cells: list[_Cell] = []
    for word in re.finditer(r"\S+", line[0]):
        left, bottom, _, top = glyphs.get_charbox(line.start() + word.start(), loose=True)
        right = glyphs.get_charbox(line.start() + word.end() - 1, loose=True)[2]
        if cells and left - cells[-1].right < MIN_GAP * (top - bottom):
            cells[-1] = _Cell(cells[-1].left, right, f"{cells[-1].text} {word[0]}")
        else:
            cells.append(_Cell(left, right, word[0]))
    return cells


def _table(lines: list[list[_Cell]]) -> Table:
    """A column begins where no cell of any line reaches."""
    starts, reach = [], float("-inf")
    for cell in sorted(chain(*lines), key=lambda it: it.left):
        if cell.left > reach:
            starts.append(cell.left)
        reach = max(reach, cell.right)
    widest = max(map(len, lines))
    # One more allows for an empty corner. Beyond that, the cells do not stand in columns.
    if len(starts) < MIN_COLUMNS or not widest <= len(starts) <= widest + 1:
        return []
    table = [[""] * len(starts) for _ in lines]
    for row, line in zip(table, lines, strict=True):
        for cell in line:
            at = bisect_right(starts, cell.left) - 1
            row[at] = f"{row[at]} {cell.text}".lstrip()
    return [] if all(map(all, table)) else table


def with_tables(text: str, tables: list[Table]) -> str:
    """Put each table in place of its words, in whatever order they were read."""
    words = list(re.finditer(r"(?<!\S)(?!#+ |\* |--- )[^\s|]+", text)) if tables else []
    places = defaultdict(list)
    for at, word in enumerate(words):
        places[word[0]].append(at)
    pieces, done, end = [], 0, 0
    for table in tables:
        own = " ".join(chain(*table)).split()
        wanted, first = Counter(own), bisect_left(places[own[0]], done)
        for at in places[own[0]][first : first + MAX_TRIES]:
            if Counter(it[0] for it in words[at : at + len(own)]) == wanted:
                done = at + len(own)
                start, stop = words[at].start(), words[done - 1].end()
                if "|" not in text[start:stop] or _has_fewer_columns(text, start, stop, table):
                    pieces += [
                        text[end:start].lstrip("| " * bool(end)).rstrip("#*| "),
                        _markdown(table),
                    ]
                    end = stop
                break
    return "\n\n".join(filter(None, map(str.strip, [*pieces, text[end:].lstrip("| " * bool(end))])))


def _has_fewer_columns(text: str, start: int, stop: int, table: Table) -> bool:
    """Whether xberg made one whole table of these words, but joined some of its columns."""
    lines = text[text.rfind("\n", 0, start) + 1 : stop].split("\n")
    is_whole = len(lines) == len(table) + 1 and "---" in lines[1]
    return is_whole and lines[0].count("|") - 1 < len(table[0])


def _markdown(table: Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
