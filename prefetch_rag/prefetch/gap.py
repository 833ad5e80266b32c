"""A gap is the words of a question that its chunks lack. By default, answers fetch only these."""

import math
from collections import Counter
from collections.abc import Sequence

from prefetch_rag.prefetch.chains.pool import MAX_CHUNK_CHARACTERS, MAX_QUESTION_CHARACTERS
from prefetch_rag.util.words import stems

# Unless the user asks for fetches, one is made only if the chunks lack this share of the question.
MIN_LACKING = 0.5
MAX_CHUNKS = 24


class Gap:
    """This compares a question with the chunks in its prompt."""

    def __init__(self, question: str, texts: Sequence[str]) -> None:
        asked = frozenset(stems(question[-MAX_QUESTION_CHARACTERS:]))
        chunks = list(map(_stems_of, texts[-MAX_CHUNKS:]))
        held = Counter(word for each in chunks for word in each & asked)
        # A word that all the chunks hold tells none of them apart.
        self._weights = {word: 1 / math.sqrt(1 + held[word]) for word in sorted(asked)}
        self._missing = asked.difference(held)
        self._best = max(map(self._relevance, chunks), default=0)

    @property
    def is_wide(self) -> bool:
        return self._relevance(self._missing) >= MIN_LACKING

    def is_narrowed_by(self, text: str) -> bool:
        """Say whether a text brings a missing word, and is as relevant as the best chunk."""
        words = _stems_of(text)
        return bool(words & self._missing) and self._relevance(words) >= self._best

    def _relevance(self, words: frozenset[str]) -> float:
        found = sum(weight for word, weight in self._weights.items() if word in words)
        return found / (sum(self._weights.values()) or 1)


def _stems_of(text: str) -> frozenset[str]:
    return frozenset(stems(text[:MAX_CHUNK_CHARACTERS]))
