"""A page's characters are gathered into words with their places, and the words into lines."""

import math
import sys
import unicodedata
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from ctypes import c_double, create_string_buffer
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import regex
from pypdfium2 import PdfMatrix, raw

from prefetch_rag.corpus.pdf.direction import RIGHT_TO_LEFT, in_reading_order

# Distances are in ems, which are multiples of the font's size.
MIN_RISE, MAX_RISE, MIN_SPACE, MIN_CELL_GAP, MAX_JUMP = 0.15, 0.7, 0.12, 0.8, 4
_HYPHENS = "\x02\ufffe"  # PDFium writes these for a hyphen at the end of a line.
_BOLD = regex.compile(rb"bold|black|demi|bx", regex.IGNORECASE)


class Glyph(NamedTuple):
    left: float
    right: float
    text: str


@dataclass
class Word:
    left: float
    right: float
    baseline: float
    size: float
    is_bold: bool
    is_joined: bool
    """No space stands before this word, which only left the baseline of the one before it."""
    glyphs: list[Glyph] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(glyph.text for glyph in self.glyphs)


Line = list[Word]


def words_by_angle(page: Any) -> dict[int, list[Word]]:
    """Group a page's words by their angle. Each group's places are those that make it upright."""
    glyphs, groups = page.get_textpage(), defaultdict(list)
    box, matrix, x, y = raw.FS_RECTF(), raw.FS_MATRIX(), c_double(), c_double()
    font, turn, is_new_line = create_string_buffer(256), None, False
    word: Word | None = None
    for at in range(glyphs.count_chars()):
        character = chr(min(raw.FPDFText_GetUnicode(glyphs, at), sys.maxunicode))
        is_new_line |= character in "\r\n"
        if character.isspace() and character not in "\r\n":
            word = None
        if character.isspace() or (character < " " and character not in _HYPHENS):
            continue
        if word is None or is_new_line:
            raw.FPDFText_GetMatrix(glyphs, at, matrix)
            angle = 5 * round(math.degrees(math.atan2(matrix.b, matrix.a)) / 5) % 360
            turn = PdfMatrix().rotate(angle) if angle else None
        raw.FPDFText_GetLooseCharBox(glyphs, at, box)
        raw.FPDFText_GetCharOrigin(glyphs, at, x, y)
        left, right, baseline = x.value, box.right, y.value
        if turn:
            right = turn.on_rect(box.left, box.bottom, box.right, box.top)[2]
            left, baseline = turn.on_point(x.value, y.value)
        # PDFium may see a new line between glyphs that touch.
        if word and is_new_line and math.hypot(left - word.right, baseline - word.baseline) > 1:
            word = None
        is_new_line = False
        is_far = word and max(left - word.right, word.left - right) > MAX_JUMP * word.size
        is_shifted = word and abs(baseline - word.baseline) > MIN_RISE * word.size
        if not word or is_far or (is_shifted and _stands_after(word, left, character)):
            raw.FPDFText_GetMatrix(glyphs, at, matrix)
            raw.FPDFText_GetFontInfo(glyphs, at, font, len(font), None)
            size = abs(raw.FPDFText_GetFontSize(glyphs, at)) * math.hypot(matrix.c, matrix.d)
            is_bold, is_joined = bool(_BOLD.search(font.value)), bool(word and not is_far)
            groups[angle].append(word := Word(left, right, baseline, size or 1, is_bold, is_joined))
        word.left, word.right = min(word.left, left), max(word.right, right)
        word.glyphs.append(Glyph(left, right, "-" if character in _HYPHENS else character))
        if character in _HYPHENS:
            word = None
    return groups


def _stands_after(word: Word, left: float, character: str) -> bool:
    """Say whether a character is beside a word, unlike an accent or text that runs downwards."""
    return left > word.right - word.size / 2 and unicodedata.category(character)[0] != "M"


def lines_of(words: Iterable[Word]) -> list[Line]:
    """Gather the words that follow each other at one height."""
    lines: list[Line] = []
    for word in words:
        first = lines[-1][0] if lines else None
        if first and abs(word.baseline - first.baseline) < MAX_RISE * max(word.size, first.size):
            lines[-1].append(word)
        else:
            lines.append([word])
    return [sorted(line, key=lambda word: word.left) for line in lines]


def cells_of(line: Line) -> Iterator[Line]:
    """Split a line at its wide gaps."""
    cuts = (at for at, it in enumerate(pairwise(line), start=1) if _gap(*it) > MIN_CELL_GAP)
    return (line[start:end] for start, end in pairwise([0, *cuts, len(line)]))


def text_of(line: Line) -> str:
    """Return a line in reading order. Raised digits are marked, or 10⁶ would read as 106."""
    if any(RIGHT_TO_LEFT.search(word.text) for word in line):
        return in_reading_order(_as_shown(line))
    pieces, base = [line[0].text], line[0]
    for before, word in pairwise(line):
        text, rise = word.text, (word.baseline - base.baseline) / base.size
        is_shifted = abs(word.baseline - before.baseline) > MIN_RISE * base.size
        if word.is_joined or (is_shifted and _gap(before, word) < MIN_SPACE):
            is_raised = rise > MIN_RISE and regex.search(r"\d", text)
            pieces.append(f"^{text}^" if is_raised else text)
        else:
            pieces.append(f" {text}")
            base = word
    return "".join(pieces)


def _as_shown(line: Line) -> str:
    """Return a line from left to right, by its glyphs' places, since PDFium mixes their order."""
    glyphs = sorted((it for word in line for it in word.glyphs), key=lambda it: it.left + it.right)
    letters = [it for it in glyphs if not unicodedata.combining(it.text)] or glyphs
    texts, middles = [it.text for it in letters], [it.left + it.right for it in letters]
    for mark in glyphs if len(letters) < len(glyphs) else ():
        if unicodedata.combining(mark.text):  # A vowel sign goes with the nearest letter.
            at = bisect(middles, middle := mark.left + mark.right, hi=len(middles) - 1)
            at -= at > 0 and middle - middles[at - 1] < middles[at] - middle
            texts[at] = mark.text + texts[at]
    spaces = (" " * (b.left - a.right > MIN_SPACE * line[0].size) for a, b in pairwise(letters))
    return "".join(space + text for space, text in zip(["", *spaces], texts, strict=True))


def _gap(before: Word, word: Word) -> float:
    return (word.left - before.right) / max(before.size, word.size)
