"""Lexical features foretell a need from discourse markers, copying, and what is left to say."""

import math
from collections import Counter

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.prefetch.needs import HORIZON_TOKENS

MARKERS = frozenset({
    "however", "although", "but", "because", "therefore", "thus", "so", "also", "additionally",
    "furthermore", "moreover", "according", "specifically", "first", "second", "next", "then",
    "finally", "while", "whereas", "which", "who", "including", "such", "based", "since",
})  # fmt: skip
# These words promise another, so a phrase that ends with one is not whole.
OPENERS = frozenset({
    "a", "an", "the", "of", "in", "on", "at", "to", "by", "for", "from", "with", "as", "and", "or",
    "is", "are", "was", "were", "has", "had", "that", "named", "called", '"', "(",
})  # fmt: skip
_SENTENCE_ENDS = (".", "?", "!", "\u3002")
_RECENT_TOKENS = 16


class LexicalFeatures:
    """This reads one answer's words. Drafts play no part, so they cannot change a decision."""

    def __init__(self, encoder: PromptEncoder, question: str) -> None:
        self._word = encoder.word
        self._asked = Counter(map(encoder.word, encoder.encode_text(f" {question}")[0]))
        self._telling = {word for word in self._asked if _is_telling(word)}
        self._prompt_length = 0
        self._in_sources: Counter[str] = Counter()

    def read(self, decoder: Decoder, index: int, likely: int) -> list[float]:
        """Return the features before token number `index`, for which `likely` scores best."""
        ids, length = decoder.ids, len(decoder.ids) - index
        if length != self._prompt_length:  # chunks have joined
            self._prompt_length = length
            self._in_sources = Counter(map(self._word, ids[:length])) - self._asked
        said = [self._word(id) for id in (*ids[length:], likely)]
        ends = [at for at, word in enumerate(said) if word.endswith(_SENTENCE_ENDS)]
        unsaid = self._telling.difference(said)
        recent = set(filter(_is_telling, said[-_RECENT_TOKENS:]))
        return [
            math.log1p(index),
            math.log1p(index - max(ends, default=0)),
            math.log1p(len(ends)),
            said[-1] in MARKERS,
            said[-1] in OPENERS,
            said[-1] in self._asked,
            said[-1] in self._in_sources,
            len(unsaid) / max(len(self._telling), 1),
            math.log1p(len(unsaid)),
            self._share_in_sources(self._telling),
            self._share_in_sources(recent),
            math.log(length),
            *self._copying(decoder, likely, length),
        ]

    def _share_in_sources(self, words: set[str]) -> float:
        return sum(word in self._in_sources for word in words) / len(words) if words else 1.0

    def _copying(self, decoder: Decoder, likely: int, prompt_length: int) -> list[float]:
        """Return the features of copying. A model that copies a sentence is sure until it ends."""
        matched, source = decoder.drafter.match([likely])
        ahead = [self._word(id) for id in decoder.ids[source : source + 2 * HORIZON_TOKENS]]
        left = next(
            (n for n, word in enumerate(ahead) if word.endswith(_SENTENCE_ENDS)), len(ahead)
        )
        return [
            matched,
            left,
            len(ahead) > 0 and left < HORIZON_TOKENS,
            sum(word in self._asked for word in ahead[:left]) / max(left, 1),
            matched > 0 and source > prompt_length,
        ]


def _is_telling(word: str) -> bool:
    return len(word) > 2 and word not in OPENERS and word not in MARKERS
