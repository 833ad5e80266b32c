"""This module fits one scorer of looking ahead to labelled features, by L-BFGS."""

from typing import Any

import numpy as np
from scipy.optimize import minimize

from prefetch_rag.prefetch.chains.scorers import Features, Scorer

Example = tuple[Features, bool]
WEIGHT_DECAY, STEPS = 10, 120


def fit_scorer(examples: list[Example], hidden: int) -> Scorer:
    names = list(examples[0][0])
    inputs = np.array([[row[name] for name in names] for row, _ in examples], np.float32)
    labels = np.array([label for _, label in examples], np.float32)
    mean, deviation = inputs.mean(0), inputs.std(0) + 0.05
    inputs = (inputs - mean) / deviation
    sizes = [len(names) * (hidden + 1), hidden + 1, hidden]
    decay = np.repeat([WEIGHT_DECAY, 0, WEIGHT_DECAY], sizes)

    def split(vector: Any) -> tuple[Any, Any, Any]:
        weights, biases, outputs = np.split(vector, np.cumsum(sizes[:2]))
        return weights.reshape(len(names), -1), biases, outputs

    def loss_and_gradient(vector: Any) -> tuple[float, Any]:
        weights, biases, outputs = split(vector.astype(np.float32))
        sums = inputs @ weights + biases
        log_odds = sums[:, 0] + (units := np.tanh(sums[:, 1:])) @ outputs
        errors = 0.5 + 0.5 * np.tanh(log_odds / 2) - labels
        back = np.c_[errors, errors[:, None] * outputs * (1 - units**2)]
        loss = (np.logaddexp(0, log_odds) - labels * log_odds).sum(dtype=float)
        gradient = np.r_[(inputs.T @ back).ravel(), back.sum(0), errors @ units]
        return loss + decay @ vector**2 / 2, gradient + decay * vector

    start = np.random.default_rng(0).normal(0, 0.1, sum(sizes))
    best = minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": STEPS}
    )
    weights, biases, outputs = split(best.x)
    weights = weights / deviation[:, None]
    return Scorer(
        inputs=dict(zip(names, weights.round(3).tolist(), strict=True)),
        biases=(biases - mean @ weights).round(3).tolist(),
        outputs=outputs.round(3).tolist(),
    )
