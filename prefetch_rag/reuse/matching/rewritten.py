"""This module finds a chunk that a framework escaped, split or cut on its way into the prompt."""

import html
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from prefetch_rag.store.keys import anchors, code_points

SEED_CHARACTERS = 20
# Less than this, or than half of a short chunk, is a quotation of it.
MIN_CHARACTERS = 200
# An escape is at most this many times as long as its character.
GROWTH = 6
MAX_TRIES = 16
# A splitter may put this much between two parts, such as a label and their overlap again.
MAX_INSERT_CHARACTERS = 1500
_TAKEN = 2**32 - 1
_SIGN = re.compile(r"[^\W_]+|\S")
_ESCAPE = re.compile(r"\\(?:[nrtf\\]|x[0-9a-f]{2}|u[0-9a-f]{4})")
_ENTITY = re.compile(r"&(?:amp|quot|lt|gt|#\w+);")


class Piece(NamedTuple):
    """These characters are the same in the prompt, from `at`, and in a chunk, from `offset`."""

    at: int
    offset: int
    length: int


@dataclass(frozen=True)
class Rewritten:
    text: str
    start: int
    stop: int
    pieces: list[Piece]
    """The stored KV of these pieces may be used. Their `at` is counted from `start`."""
    shortfall: str | None
    """This says why much of the chunk cannot be reused, and what to change."""


class Haystack:
    """A haystack holds the parts of a prompt that nothing else has claimed."""

    def __init__(self, text: str, taken: Iterable[range]) -> None:
        self._text = text
        self._codes = code_points(text).copy()
        """A character that is taken has a code that no chunk holds."""
        for span in taken:
            self._take(span.start, span.stop)
        (hashes,) = anchors(text, SEED_CHARACTERS)
        is_free = self._codes != _TAKEN
        starts = np.flatnonzero(is_free[: len(hashes)] & is_free[SEED_CHARACTERS - 1 :])
        order = np.argsort(hashes[starts] << 31 | starts)
        self._starts = starts[order]
        self._seeds = hashes[self._starts]
        """These are the sorted hashes of the free stretches, which begin at `_starts`."""

    def claim(self, chunk: str, must_be_whole: bool = False) -> Rewritten | None:
        pieces = self._align(chunk) if len(self._seeds) else []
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
        self._codes[start:stop] = _TAKEN

    def _align(self, chunk: str) -> list[Piece]:
        """Return the pieces that a chunk shares with the prompt, in order.

        Phrases recur, so the longest matches go first, and the others must fit around them.
        """
        pieces: list[Piece] = []
        for piece in sorted(self._matches(chunk), key=lambda each: -each.length):
            place = bisect_left(pieces, piece.offset, key=lambda each: each.offset)
            neighbours = pairwise([*pieces[:place][-1:], piece, *pieces[place : place + 1]])
            if all(_may_follow(*pair) for pair in neighbours):
                pieces.insert(place, piece)
        return pieces

    def _matches(self, chunk: str) -> Iterator[Piece]:
        codes, (hashes,) = code_points(chunk), anchors(chunk, SEED_CHARACTERS)
        firsts = np.searchsorted(self._seeds, hashes)
        seeded = np.flatnonzero(self._seeds.take(firsts, mode="clip") == hashes)
        done = end = 0
        for offset in seeded.tolist():
            if offset < done:
                continue
            places = self._starts[
                firsts[offset] : self._seeds.searchsorted(hashes[offset], "right")
            ]
            first = places.searchsorted(end)
            tried = [*places[first:][:MAX_TRIES].tolist(), *places[:first][:MAX_TRIES].tolist()]
            matches = (Piece(at, offset, self._same(codes[offset:], at)) for at in tried)
            piece = max(matches, key=lambda each: each.length)
            if piece.length >= SEED_CHARACTERS:
                yield piece
                done, end = offset + piece.length, piece.at + piece.length

    def _same(self, codes: np.ndarray, at: int) -> int:
        """Count the leading characters that stand, free, in the text from an offset on."""
        own, width = self._codes[at : at + len(codes)], 1024
        for start in range(0, len(own), width):
            part = own[start : start + width]
            if (differs := part != codes[start : start + len(part)]).any():
                return start + int(differs.argmax())
        return len(own)

    def _before_a_cut(self, chunk: str, pieces: list[Piece]) -> list[Piece]:
        """Return the pieces before the first place at which words were taken out of the chunk.

        Stored KV has read all that precedes it in its chunk, so it must not follow a word that was
        taken out: that may have been a redaction.
        """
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
