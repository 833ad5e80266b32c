"""The token loop asks a row of logits for its best token and its entropy."""

from collections.abc import Iterator
from math import isnan

import torch
from torch import Tensor

RUNNERS_UP = 4
# A row's summary has the sampler's choice or NaN, the entropy, the likeliest tokens from the best
# on, and their probabilities.
CHOSEN, ENTROPY, BEST = range(3)
SUMMARY_WIDTH = BEST + 2 * RUNNERS_UP


class Summarised(Tensor):
    """This is a row of logits on a device, whose step has already sent these figures to the host.

    Anything that is computed from it is a plain tensor, so the figures cannot go stale.
    """

    best: int
    entropy: float
    chosen: int | None
    """The call's sampler chose this token within the step, if it chose one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, logits: Tensor, best: int, entropy: float, chosen: int | None) -> "Summarised":
        row = logits.as_subclass(cls)
        row.best, row.entropy, row.chosen = best, entropy, chosen
        return row


class SummarisedRows:
    """These are one call's rows of a step. A row is made only if its draft turns out right."""

    def __init__(self, logits: Tensor, first: int, summaries: list[list[float]]) -> None:
        self._logits = logits
        self._first = first
        self._summaries = summaries

    def __getitem__(self, row: int) -> Tensor:
        chosen, entropy, best = self._summaries[row][: BEST + 1]
        choice = None if isnan(chosen) else int(chosen)
        return Summarised.of(self._logits[self._first + row], int(best), entropy, choice)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self._summaries)))

    def runners_up(self) -> list[list[float]]:
        """Return each row's likeliest tokens, followed by their probabilities."""
        return [summary[BEST:] for summary in self._summaries]


Scores = list[Tensor] | SummarisedRows


def best_token(logits: Tensor) -> int:
    return logits.best if isinstance(logits, Summarised) else int(logits.argmax())


def entropy(logits: Tensor) -> float:
    """Return the entropy of one row of logits, in nats."""
    if isinstance(logits, Summarised):
        return logits.entropy
    logs = logits.log_softmax(-1).clamp_min_(-80)  # below it, `exp` is slow on denormals
    return -float(torch.dot(logs.exp(), logs))
