"""This module finds the tables whose rows and columns are ruled."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_float, c_int
from itertools import islice, pairwise
from typing import Any, NamedTuple

import regex
from pypdfium2 import PdfMatrix, raw

from prefetch_rag.corpus.pdf.words import Line, Word, cells_of, lines_of, text_of

NEAR = 3.0  # Rules that are this many points apart are one rule.
# A page with more than these is a drawing.
MAX_PATHS, MAX_SEGMENTS, MAX_RULES = 10_000, 1000, 400
_FIGURE = regex.compile(r"\P{L}*\d\P{L}*")


class Rule(NamedTuple):
    at: float
    start: float
    end: float

    def covers(self, place: float) -> bool:
        return self.start - NEAR <= place <= self.end + NEAR


class Grid:
    """A grid is a set of rules that touch. Its outer cells need no rule on their outer side."""

    def __init__(self, across: list[Rule], down: list[Rule]) -> None:
        self._across, self._down = _by_place(across), _by_place(down)
        self._xs, self._ys = _with_ends(self._down, across), _with_ends(self._across, down)

    def holds(self, line: Line) -> bool:
        return any(
            self._xs[0] < word.left + NEAR < self._xs[-1]
            and self._ys[0] < word.baseline + word.size / 3 < self._ys[-1]
            for word in line
        )

    def table(self, lines: list[Line]) -> list[list[str]]:
        """Return the rows of these lines, or none if some rows or columns have no rule."""
        words: defaultdict[tuple[int, int], list[Word]] = defaultdict(list)
        for word in (word for line in lines for word in line):
            row = bisect(self._ys, word.baseline + word.size / 3, 1, len(self._ys) - 1)
            words[self._origin(row, bisect(self._xs, (word.left + word.right) / 2))].append(word)
        cells = {
            place: lines_of(sorted(each, key=lambda word: -word.baseline))
            for place, each in words.items()
        }
        rows, columns = (sorted({place[axis] for place in cells}) for axis in (0, 1))
        texts = {place: list(map(text_of, each)) for place, each in cells.items()}
        is_tall = sum(len(each) > 2 for each in cells.values()) >= len(columns) and len(rows) < 3
        stacked = sum(len(it) > 1 and all(map(_FIGURE.fullmatch, it)) for it in texts.values())
        gapped = sum(all(len([*cells_of(it)]) > 1 for it in each) for each in cells.values())
        is_sparse = 4 * len(cells) < len(rows) * len(columns)
        if min(len(rows), len(columns)) < 2 or is_tall or is_sparse:
            return []
        if stacked >= len(rows) / 4 or gapped >= len(rows) / 2:
            return []
        # A cell that spans rows is repeated in each of them.
        return [
            ["\n".join(texts.get((self._origin(row, at)[0], at), ())) for at in columns]
            for row in reversed(rows)
        ]

    def _origin(self, row: int, column: int) -> tuple[int, int]:
        """Return the top left part of a cell, which may span rows or columns."""
        xs, ys = self._xs, self._ys
        if 0 < column < len(xs):
            while column > 1 and not _is_ruled(self._down[xs[column - 1]], *ys[row - 1 : row + 1]):
                column -= 1
            while row + 1 < len(ys) and not _is_ruled(
                self._across[ys[row]], *xs[column - 1 : column + 1]
            ):
                row += 1
        return row, column


def _is_ruled(rules: list[Rule], start: float, end: float) -> bool:
    return any(rule.start <= (start + end) / 2 <= rule.end for rule in rules)


def _by_place(rules: list[Rule]) -> defaultdict[float, list[Rule]]:
    found = defaultdict(list)
    for rule in rules:
        found[rule.at].append(rule)
    return found


def _with_ends(places: dict[float, list[Rule]], crossing: list[Rule]) -> list[float]:
    low, high = min(rule.start for rule in crossing), max(rule.end for rule in crossing)
    inner = sorted(places)
    return [low] * (low < inner[0] - NEAR) + inner + [high] * (high > inner[-1] + NEAR)


def grids_on(page: Any, angle: int) -> Iterator[Grid]:
    across: list[Rule] = []
    down: list[Rule] = []
    for (x0, y0), (x1, y1) in _strokes(page, PdfMatrix().rotate(angle)):
        if abs(y1 - y0) < 1 and abs(x1 - x0) > NEAR:
            across.append(Rule(y0, min(x0, x1), max(x0, x1)))
        elif abs(x1 - x0) < 1 and abs(y1 - y0) > NEAR:
            down.append(Rule(x0, min(y0, y1), max(y0, y1)))
    across, down = _merged(across), _merged(down)
    groups: list[tuple[set[Rule], list[Rule]]] = []
    for rule in down if max(len(across), len(down)) <= MAX_RULES else ():
        group = {it for it in across if it.covers(rule.at) and rule.covers(it.at)}, [rule]
        for other in [each for each in groups if each[0] & group[0]]:
            groups.remove(other)
            group = group[0] | other[0], group[1] + other[1]
        groups.append(group)
    return (Grid(sorted(rows), columns) for rows, columns in groups if rows)


def _merged(rules: list[Rule]) -> list[Rule]:
    """Join the rules that continue or double each other."""
    snapped, last = [], -math.inf
    for rule in sorted(rules):
        last = rule.at if rule.at - last > NEAR else last
        snapped.append(rule._replace(at=last))
    merged: list[Rule] = []
    for rule in sorted(snapped):
        if merged and merged[-1].at == rule.at and merged[-1].covers(rule.start):
            merged[-1] = merged[-1]._replace(end=max(rule.end, merged[-1].end))
        else:
            merged.append(rule)
    return merged


def _strokes(page: Any, turn: Any) -> Iterator[tuple[tuple[float, float], ...]]:
    """Yield the ends of each straight line that is drawn, or that bounds a thin filled shape."""
    x, y, fill, is_stroked = c_float(), c_float(), c_int(), c_int()
    for path in islice(page.get_objects([raw.FPDF_PAGEOBJ_PATH]), MAX_PATHS):
        matrix, outer = path.get_matrix(), path
        while outer := outer.container:
            matrix = matrix.multiply(outer.get_matrix())
        matrix, shapes = matrix.multiply(turn), list[list[tuple[float, float]]]()
        raw.FPDFPath_GetDrawMode(path, fill, is_stroked)
        for at in range(min(raw.FPDFPath_CountSegments(path), MAX_SEGMENTS)):
            raw.FPDFPathSegment_GetPoint(segment := raw.FPDFPath_GetPathSegment(path, at), x, y)
            if not shapes or raw.FPDFPathSegment_GetType(segment) != raw.FPDF_SEGMENT_LINETO:
                shapes.append([])
            shapes[-1].append(matrix.on_point(x.value, y.value))
        for points in shapes:
            if is_stroked or min(max(it) - min(it) for it in zip(*points, strict=True)) < NEAR:
                yield from pairwise(points)
