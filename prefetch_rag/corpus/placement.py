"""This module checks that an answer's claim stands where its sources speak of the question."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from prefetch_rag.util.words import WORD, names, sentences, stem, stems

# A sentence's support is its match with the question, times the share of the claim that it holds.
# Some sentence's support must reach this share of the best match.
MIN_SUPPORT = 0.45
LINKED = 0.5


class _Sentence(NamedTuple):
    source: int
    words: set[str]
    match: float
    """This scores its words against the question. Its neighbours and its source count too."""


def _subject(text: str) -> set[str]:
    """Return the first and last word of the name that opens a text, if that has several."""
    at = next(names(text[:200]), None)
    words = stems(text[at]) if at and at.start < len("The ") + 1 else []
    return {words[0], words[-1]} if len(words) > 1 else set()


class Placement:
    def __init__(self, question: str, sources: Sequence[str]) -> None:
        self._asked = set(stems(question))
        cut = [[set(stems(each)) for each in sentences(text)] for text in sources]
        counts, total = (
            Counter(it for own in cut for each in own for it in each),
            sum(map(len, cut)),
        )
        self._weights = {word: math.log(1 + total / (1 + count)) for word, count in counts.items()}
        asked, self._sentences = self._asked & counts.keys(), list[_Sentence]()
        for source, own in enumerate(cut):
            shared = [each & asked for each in own]
            whole = self._weight(set[str]().union(*shared))
            for at, words in enumerate(own):
                near = set[str]().union(*shared[max(0, at - 1) : at + 2])
                match = 2 * self._weight(shared[at]) + self._weight(near) + whole
                self._sentences.append(_Sentence(source, words, match))
        self._best = max((each.match for each in self._sentences), default=0)
        closest = set[str]().union(*cut[self.closest_source()]) if cut else set()
        self._linked = {
            source
            for source, text in enumerate(sources)
            if (subject := _subject(text)) - self._asked
            and subject <= closest
            and source != self.closest_source()
        }

    def _match(self, sentence: _Sentence) -> float:
        """Score a sentence. A second hop lacks the question's words, so it gets a bonus."""
        return sentence.match + LINKED * self._best * (sentence.source in self._linked)

    def _weight(self, words: set[str]) -> float:
        return math.fsum(map(self._weights.__getitem__, words))

    def closest_source(self) -> int:
        return max(self._sentences, key=lambda each: each.match).source if self._best else 0

    def misplaced(self, answer: str) -> list[str]:
        """Return the words of a claim that the sources hold only where they speak of other things.

        The claim is the first sentence's new names and figures, or else its new words.
        """
        first = next(iter(sentences(answer)), "")
        new = (set(stems(first)) - self._asked) & self._weights.keys()
        named = {word for at in names(first) for word in stems(first[at])}
        claim = {word for word in new if word in named or word.isdigit()} or new
        if not (claim and self._best):
            return []
        support = max(self._match(it) * self._weight(claim & it.words) for it in self._sentences)
        if support >= MIN_SUPPORT * self._best * self._weight(claim):
            return []
        return list(dict.fromkeys(word for word in WORD.findall(first) if stem(word) in claim))
