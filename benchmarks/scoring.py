"""These bootstrap intervals say how sure a comparison is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
# A ratio above this means that the denominator of some resamples was 0.
_UNBOUNDED = 1e6


def ratio_text(above: Sequence[float], below: Sequence[float]) -> str:
    if not sum(below):
        return "-"
    low, high = _ratio_interval(above, below)
    interval = f"{low:.2f}-{high:.2f}" if high < _UNBOUNDED else f"over {low:.2f}"
    return f"{sum(above) / sum(below):.2f}x ({interval})"


def mean_text(values: Sequence[float], weights: Sequence[float]) -> str:
    low, high = _ratio_interval(np.multiply(values, weights).tolist(), weights)
    return f"{np.average(values, weights=weights):.4f} ({low:.4f}-{high:.4f})"


def difference_text(first: Sequence[float], second: Sequence[float]) -> str:
    differences = np.subtract(first, second, dtype=float)
    low, high = np.percentile(differences[_draws(len(first))].mean(1), [2.5, 97.5])
    return f"{differences.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def _draws(size: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(size, size=(RESAMPLES, size))


def _ratio_interval(above: Sequence[float], below: Sequence[float]) -> tuple[float, float]:
    """Return a 95% bootstrap interval for the ratio of two paired sums."""
    draws = _draws(len(above))
    tops, bottoms = (np.array(values, float)[draws].sum(1) for values in (above, below))
    low, high = np.percentile(tops / np.maximum(bottoms, 1e-9), [2.5, 97.5])
    return float(low), float(high)
