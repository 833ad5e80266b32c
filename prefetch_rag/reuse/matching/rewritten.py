"""Finding a chunk that a framework escaped, split or cut on its way into the prompt."""

import html
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

SEED_CHARACTERS = 20
# Less than this, or than half of a short chunk, is a quotation of it.
MIN_CHARACTERS = 200
# An escape is at most this many times as long as its character.
GROWTH = 6
MAX_TRIES = 16
# What a splitter may put between two parts: a label, and their overlap again.
MAX_INSERT_CHARACTERS = 1500
_SIGN = re.compile(r"[^\W_]+|\S")
_ESCAPE = re.compile(r"\\(?:[nrtf\\]|x[0-9a-f]{2}|u[0-9a-f]{4})")
_ENTITY = re.compile(r"&(?:amp|quot|lt|gt|#\w+);")


class Piece(NamedTuple):
    """Characters that are the same in the prompt, from `at`, and in a chunk, from `offset`."""

    at: int
    offset: int
    length: int


@dataclass(frozen=True)
class Rewritten:
    text: str
    start: int
    stop: int
    pieces: list[Piece]
    """Those whose stored KV may be used, with `at` counted from `start`."""
    shortfall: str | None
    """Why much of it cannot be reused, and what to change."""


class Haystack:
    """The parts of a prompt that nothing else has claimed."""

    def __init__(self, text: str, taken: Iterable[range]) -> None:
        self._text = text
        self._is_free = bytearray(b"\1" * len(text))
        for span in taken:
            self._take(span.start, span.stop)
        self._seeds: defaultdict[str, list[int]] = defaultdict(list)
        for free in re.finditer(b"\1+", self._is_free):
            for at in range(free.start(), free.end() - SEED_CHARACTERS + 1):
                self._seeds[text[at : at + SEED_CHARACTERS]].append(at)

    def claim(self, chunk: str, must_be_whole: bool = False) -> Rewritten | None:
        pieces = self._align(chunk) if self._seeds else []
        if sum(each.length for each in pieces) < min(MIN_CHARACTERS, len(chunk) / 2):
            return None
        start, stop = pieces[0].at, pieces[-1].at + pieces[-1].length
        usable = self._before_a_cut(chunk, pieces)
        tail = len(chunk) - pieces[-1].offset - pieces[-1].length
        if must_be_whole and (usable != pieces or tail >= SEED_CHARACTERS):
            return None
        self._take(start, stop)
        shortfall = None
        if sum(each.length for each in usable) < 0.8 * (stop - start):
            shortfall = _advice(self._text, start, stop, is_cut=usable != pieces)
        return Rewritten(
            chunk, start, stop, [p._replace(at=p.at - start) for p in usable], shortfall
        )

    def _take(self, start: int, stop: int) -> None:
        self._is_free[start:stop] = bytes(stop - start)

    def _align(self, chunk: str) -> list[Piece]:
        """Phrases recur, so the longest matches go first, and the others must fit around them."""
        pieces: list[Piece] = []
        for piece in sorted(self._matches(chunk), key=lambda each: -each.length):
            place = bisect_left(pieces, piece.offset, key=lambda each: each.offset)
            neighbours = pairwise([*pieces[:place][-1:], piece, *pieces[place : place + 1]])
            if all(_may_follow(*pair) for pair in neighbours):
                pieces.insert(place, piece)
        return pieces

    def _matches(self, chunk: str) -> Iterator[Piece]:
        offset = end = 0
        while offset <= len(chunk) - SEED_CHARACTERS:
            places = self._seeds.get(chunk[offset : offset + SEED_CHARACTERS], [])
            first = bisect_left(places, end)
            tried = [*places[first : first + MAX_TRIES], *places[: min(first, MAX_TRIES)]]
            matches = (Piece(at, offset, self._same(chunk, offset, at)) for at in tried)
            piece = max(matches, key=lambda each: each.length, default=None)
            if piece and piece.length >= SEED_CHARACTERS:
                yield piece
                offset, end = offset + piece.length, piece.at + piece.length
            else:
                offset += 1

    def _same(self, chunk: str, offset: int, at: int) -> int:
        limit = min(len(chunk) - offset, len(self._text) - at)
        differing = (
            n
            for n in range(limit)
            if chunk[offset + n] != self._text[at + n] or not self._is_free[at + n]
        )
        return next(differing, limit)

    def _before_a_cut(self, chunk: str, pieces: list[Piece]) -> list[Piece]:
        """Stored KV has read all that precedes it in its chunk, so it must not follow a word that
        was taken out: that may have been a redaction."""
        end, prompt_end = 0, max(0, pieces[0].at - GROWTH * pieces[0].offset)
        for number, (at, offset, length) in enumerate(pieces):
            # A piece may end or begin within a word.
            left = _word_length(chunk[max(0, end - SEED_CHARACTERS) : end][::-1])
            right = _word_length(chunk[offset : offset + SEED_CHARACTERS])
            shown = iter(_SIGN.findall(_unescaped(self._text[prompt_end - left : at + right])))
            if not all(sign in shown for sign in _SIGN.findall(chunk[end - left : offset + right])):
                return pieces[:number]
            end, prompt_end = offset + length, at + length
        return pieces


def _may_follow(first: Piece, second: Piece) -> bool:
    room = GROWTH * (second.offset - first.offset - first.length) + MAX_INSERT_CHARACTERS
    return 0 <= second.at - first.at - first.length <= room


def _word_length(text: str) -> int:
    return len(list(takewhile(str.isalnum, text)))


def _unescaped(text: str) -> str:
    return html.unescape(_ESCAPE.sub(lambda it: it[0].encode().decode("unicode_escape"), text))


def _advice(text: str, start: int, stop: int, is_cut: bool) -> str:
    if is_cut:
        return (
            "words were cut from it on its way into the prompt, and the stored KV behind them "
            "would still carry them: index the text as the prompt holds it, or in smaller chunks"
        )
    if "page_content=" in text:
        return "it arrived as a Document's repr: join the documents' page_content instead"
    if _ENTITY.search(text, start, stop):
        return "it was HTML-escaped: in a mustache template, write {{{context}}}"
    return "it was escaped or split on its way into the prompt: pass its text on unchanged"
