"""Whether an answer is right, and how sure a comparison is."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
# Some resamples had nothing below the line.
_UNBOUNDED = 1e6


def _words(text: str) -> list[str]:
    words = re.sub(r"[^\w\s.]|(?<!\d)\.|\.(?!\d)", "", text.lower()).split()
    return [word for word in words if word not in ("a", "an", "the")]


def contains_gold(answer: str, golds: Sequence[str]) -> bool:
    """Whole words only, ignoring case, punctuation and articles."""
    text = f" {' '.join(_words(answer))} "
    return any(f" {' '.join(words)} " in text for words in map(_words, golds) if words)


def f1(answer: str, golds: Sequence[str]) -> float:
    """Word overlap with the nearest gold answer, as SQuAD scores it."""
    said = Counter(_words(answer))
    wanted = (Counter(_words(gold)) for gold in golds)
    return max(2 * (said & gold).total() / (said.total() + gold.total() or 1) for gold in wanted)


def ratio_text(above: Sequence[float], below: Sequence[float]) -> str:
    if not sum(below):
        return "-"
    low, high = _ratio_interval(above, below)
    interval = f"{low:.2f}-{high:.2f}" if high < _UNBOUNDED else f"over {low:.2f}"
    return f"{sum(above) / sum(below):.2f}x ({interval})"


def difference_text(first: Sequence[float], second: Sequence[float]) -> str:
    differences = np.subtract(first, second)
    low, high = np.percentile(differences[_draws(len(first))].mean(1), [2.5, 97.5])
    return f"{differences.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def _draws(size: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(size, size=(RESAMPLES, size))


def _ratio_interval(above: Sequence[float], below: Sequence[float]) -> tuple[float, float]:
    """A 95% bootstrap interval for the ratio of two paired sums."""
    draws = _draws(len(above))
    tops, bottoms = (np.array(values, float)[draws].sum(1) for values in (above, below))
    low, high = np.percentile(tops / np.maximum(bottoms, 1e-9), [2.5, 97.5])
    return float(low), float(high)
