"""Mending the words of a PDF that xberg joins or parts wrongly: those with a raised mark, as
in 83,190,556², and those with a hyphen at a line's end, as in 1990-1995."""

import re
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_double
from itertools import chain, cycle, pairwise
from typing import Any

from pypdfium2 import raw

# Unicode's noncharacters, which no text holds.
_RAISED, _BREAK = "\ufdd0", "\ufdd1"
_WORD = re.compile(rf"(?:[\w{_RAISED}{_BREAK}]|[-\u2212.,](?=[\d{_RAISED}]))+")
_AT_BREAK = re.compile(rf"(?<!\w)(\w+){_BREAK}(?=(\w+))")
_STILL_BROKEN = re.compile(r"(?<!\w)(\w+)[-\xad]\s+(?=(\w+))")
_SIGN = re.compile('[!"#*]')
_SIGN_OR_LIGATURE = re.compile('[!"#*fitl]+')
# Of a character's height.
MIN_RISE, MAX_RISE = 0.15, 0.9


def printed_text(glyphs: Any, text: str) -> str:
    """A page's text, with signs around raised marks and in place of hyphens at a line's end."""
    cuts = [0, *chain.from_iterable(_raised_spans(glyphs, text)), len(text)]
    text = _RAISED.join(text[start:end] for start, end in pairwise(cuts))
    text = text.replace(f"\r\n{_RAISED}", _RAISED)
    # PDFium has its own sign for the hyphens that it has found.
    return re.sub(r"(?<=\w)(?:[\x02\ufffe]|[-\xad] ?\r?\n)(?=\w)", _BREAK, text)


def _raised_spans(glyphs: Any, text: str) -> Iterator[tuple[int, int]]:
    """Digits that stand above the baseline of the character before them."""

    def is_raised(at: int, base: int) -> bool:
        left, bottom, right, top = glyphs.get_charbox(base, loose=True)
        x, y = _origin(glyphs, at)
        is_near = (left + right) / 2 < x < right + (top - bottom)
        rise = y - _origin(glyphs, base)[1]
        return bool(is_near and MIN_RISE * (top - bottom) < rise < MAX_RISE * (top - bottom))

    end = 0
    # PDFium may take a raised mark for a new line.
    for match in re.finditer(r"[\w.,](?=(?:\r\n)?([-\u2212]?\d))", text):
        base, start = match.start(), match.start(1)
        if base >= end and _is_upright(glyphs, base) and is_raised(start, base):
            end, baseline = start + 1, _origin(glyphs, start)[1]
            while re.match(r"[\d,]", text[end : end + 1]) and _origin(glyphs, end)[1] == baseline:
                end += 1
            yield start, end


def _origin(glyphs: Any, at: int) -> tuple[float, float]:
    raw.FPDFText_GetCharOrigin(glyphs, at, x := c_double(), y := c_double())
    return x.value, y.value


def _is_upright(glyphs: Any, at: int) -> bool:
    """On a slope, each character stands above the last."""
    raw.FPDFText_GetMatrix(glyphs, at, matrix := raw.FS_MATRIX())
    return bool(abs(matrix.b) < 0.05 * abs(matrix.a))


def respelled(text: str, printed: str) -> str:
    """Words that look alike without their signs, as 10² and 102 do, are matched in order."""
    compounds = {it.casefold() for it in re.findall(r"(?<!\w)(?=(\w+-\w+))", printed)}
    breaks = set(_AT_BREAK.findall(printed))

    def joined(match: re.Match[str], hyphen: str) -> str:
        """The first half, with a hyphen unless that only parted syllables."""
        left, right = match.groups()
        is_name = right[0].isupper() and not left.isupper()
        follows_hyphen = match.string[match.start() - 1 : match.start()] == "-"
        is_compound = follows_hyphen or f"{left}-{right}".casefold() in compounds
        return left + hyphen * (is_name or is_compound or left[-1].isdigit() or right[0].isdigit())

    text = _STILL_BROKEN.sub(lambda it: joined(it, "-") if it.groups() in breaks else it[0], text)
    spellings = defaultdict(list)
    printed = _AT_BREAK.sub(lambda it: joined(it, _BREAK), printed)
    for word in _WORD.findall(printed):
        plain = word.replace(_RAISED, "").replace(_BREAK, "")
        spellings[plain].append(word.replace(_RAISED, "^").replace(_BREAK, "-"))
    turns = {plain: cycle(words) for plain, words in spellings.items() if set(words) != {plain}}
    text = _WORD.sub(lambda it: next(turns[it[0]]) if it[0] in turns else it[0], text)
    return _without_guesses(text, printed.replace(_RAISED, "^").replace(_BREAK, "-").split())


def _without_guesses(text: str, printed: list[str]) -> str:
    """xberg takes some signs for damaged ligatures, and so reads a*b as attb. It also joins some
    short words. Either way, the result is a word that is not on the page."""
    # Without a letter it is no guess, but may be Markdown.
    unknown = {word for word in set(text.split()) - set(printed) if re.search(r"[^\W\d]", word)}
    signed = {_SIGN_OR_LIGATURE.sub("*", word): word for word in printed if _SIGN.search(word)}
    originals = {word: signed.get(_SIGN_OR_LIGATURE.sub("*", word), word) for word in unknown}
    originals |= {a + b: f"{a} {b}" for a, b in pairwise(printed) if a + b in unknown}
    return re.sub(r"\S+", lambda it: originals.get(it[0], it[0]), text)
