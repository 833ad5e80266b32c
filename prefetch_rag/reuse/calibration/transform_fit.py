"""This module fits the codec's transform to how KV varies and what an error in it costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from prefetch_rag.store.codecs.transform import MIN_VARIANCE
from prefetch_rag.store.tensor_file import TensorFile

# Samples are few, so this share of each matrix goes to its diagonal and to the mean of that.
SHRINKAGE = 0.2
_TINY = 1e-20


@dataclass
class Spread:
    """This sums the moments of each plane, which is one layer's keys or values of one head."""

    count: int = 0
    sums: Any = 0
    squares: Any = 0

    def add(self, kv: Tensor) -> None:
        kv = kv.cpu().double()
        self.count += kv.shape[3]
        self.sums, self.squares = self.sums + kv.sum(3), self.squares + kv.mT @ kv

    @property
    def mean(self) -> Tensor:
        mean: Tensor = self.sums / self.count
        return mean

    @property
    def covariance(self) -> Tensor:
        covariance: Tensor = (
            self.squares / self.count - self.mean[..., None] * self.mean[..., None, :]
        )
        return covariance


class TransformFit:
    def __init__(self, spread: Spread, metric: Tensor) -> None:
        """Fit a basis to this spread of KV. An error `e` in a plane costs `e @ metric @ e`."""
        diagonal = metric.double().diagonal(dim1=-2, dim2=-1)
        even = torch.diag_embed(diagonal + diagonal.mean(-1, keepdim=True)) / 2
        costs, axes = torch.linalg.eigh(torch.lerp(metric.double(), even, SHRINKAGE))
        scales = costs.clamp_min(_TINY).sqrt()[..., None, :]
        weigh = axes * scales
        variances, components = torch.linalg.eigh(weigh.mT @ spread.covariance @ weigh)
        self._variances = variances.clamp_min(0)
        self._basis = (components.mT @ (axes / scales).mT).bfloat16().contiguous()
        self._centre = torch.linalg.solve(self._basis.double().mT, spread.mean)

    def bits(self, step: float) -> float:
        """Estimate the bits that a value takes at this step."""
        variances = self._variances / step**2
        entropies = (2 * math.pi * math.e * (variances + 1 / 12)).log2() / 2
        return float((entropies * (variances > MIN_VARIANCE)).mean())

    def cost(self, step: float, metric: Tensor) -> float:
        """Return the cost of coding the text of the fit with this step."""
        basis, is_kept = self._basis.double(), self._variances > MIN_VARIANCE * step**2
        errors = torch.where(is_kept, step**2 / 12, self._variances)
        return float((errors * ((basis @ metric.double()) * basis).sum(-1)).sum())

    def step_for(self, bits: float) -> float:
        return largest_step(lambda step: self.bits(step) >= bits)

    def transform(
        self, kind: Literal["fitted", "learned"], step: float, coarse: float
    ) -> TensorFile:
        tensors = {"basis": self._basis, "centre": self._centre.float().contiguous()}
        tensors["order"] = self._variances.flatten().argsort(stable=True).int()
        steps = {"step": torch.tensor(step), "coarse_step": torch.tensor(coarse)}
        return TensorFile(tensors | steps, {"kind": kind})


def largest_step(is_fine_enough: Callable[[float], bool]) -> float:
    low, high = 1e-12, 1e6
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if is_fine_enough(middle) else (low, middle)
    return low
