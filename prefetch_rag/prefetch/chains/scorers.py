"""Scorers are small trained networks that give a chunk or a query its chance, from its features."""

from collections.abc import Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

Features = dict[str, float]


class Scorer(BaseModel):
    """This is a logistic regression on the features and on one hidden layer, if it has one."""

    inputs: dict[str, list[float]]
    """Each feature has a direct weight, and then one for each hidden unit."""
    biases: list[float]
    outputs: list[float]

    @cached_property
    def _matrix(self) -> NDArray[np.float64]:
        return np.array(list(self.inputs.values()))

    def chances(self, rows: Sequence[Features]) -> list[float]:
        if not rows:
            return []
        sums = np.array([[row[name] for name in self.inputs] for row in rows], float) @ self._matrix
        sums += self.biases
        log_odds = sums[:, 0] + np.tanh(sums[:, 1:]) @ self.outputs
        chances: list[float] = (0.5 + 0.5 * np.tanh(log_odds / 2)).tolist()
        return chances


class Scorers(BaseModel):
    """These were labelled by the gold passages of public questions, so they serve any model."""

    version: Literal[2] = 2
    alone: Scorer
    """This gives the chance that the question needs a chunk, judged by that chunk alone."""
    chained: Scorer
    """This gives the same chance, judged also by the chunk's links to the likely others."""
    subject: Scorer
    """This gives the chance that a phrase of the question fetches a needed chunk that is new."""
    bridge: Scorer
    """This gives the same chance for a phrase of a chunk."""

    @classmethod
    @cache
    def shipped(cls) -> Self:
        weights = files("prefetch_rag.prefetch") / "weights/lookahead.json"
        return cls.model_validate_json(weights.read_bytes())
