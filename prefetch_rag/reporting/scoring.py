"""This module judges an answer against gold answers, and says how sure a count of them is."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

_ARTICLES = ("a", "an", "the")
# These scripts put no spaces between words, or join particles to them: Thai, CJK and Hangul.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_FIGURE = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)*"
_WORD = re.compile(rf"{_FIGURE}|[{_UNSPACED}]|[^\s\d.,{_UNSPACED}]+")
_Z = NormalDist().inv_cdf(0.975)


def words_of(text: str) -> list[str]:
    """Split a text into figures and words, without case, punctuation or English articles."""
    text = unicodedata.normalize("NFKC", text).casefold()
    kept = (it if it in ".," or unicodedata.category(it)[0] in "LMN" else " " for it in text)
    words = [word.replace(",", "") for word in _WORD.findall("".join(kept))]
    return [word for word in words if word not in _ARTICLES] or words


def contains_gold(answer: str, golds: Sequence[str]) -> bool:
    """Return whether the answer holds one of the gold answers as whole words."""
    text = f" {' '.join(words_of(answer))} "
    return any(f" {' '.join(words)} " in text for words in map(words_of, golds) if words)


def f1(answer: str, golds: Sequence[str]) -> float:
    """Return the word overlap with the nearest gold answer, as SQuAD scores it."""
    said = Counter(words_of(answer))
    wanted = (Counter(words_of(gold)) for gold in golds)
    return max(2 * (said & gold).total() / (said.total() + gold.total() or 1) for gold in wanted)


def figures_of(text: str) -> set[str]:
    return {word for word in words_of(text) if word[0].isdigit()}


class Tally(NamedTuple):
    """This counts paired answers by which of the two were right."""

    both: int
    lost: int
    won: int
    neither: int

    @classmethod
    def of(cls, verdicts: Sequence[tuple[bool, bool]]) -> "Tally":
        """Count verdicts. Each says whether the baseline was right, and whether we were."""
        counts = Counter(verdicts)
        return cls(
            counts[True, True], counts[True, False], counts[False, True], counts[False, False]
        )

    def interval(self) -> tuple[float, float]:
        """Return a 95% interval for our share of right answers less the baseline's.

        It is Bonett and Price's adjusted Wald interval, which stays honest for small counts.
        """
        lost, won = ((count + 1) / (sum(self) + 2) for count in (self.lost, self.won))
        margin = _Z * math.sqrt((lost + won - (won - lost) ** 2) / (sum(self) + 2))
        return max(-1, won - lost - margin), min(1, won - lost + margin)
