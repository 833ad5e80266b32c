"""This module fits the codec's transform to what errors in the KV cost the answers.

That cost is the Fisher information of each plane. A few planes, and a few directions in each, carry
most of it. Repaired rows are computed here: they read heads that the question's own rows ignore.
"""

from collections.abc import Iterable
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.reuse.calibration.transform_fit import Spread, TransformFit, largest_step
from prefetch_rag.store.codecs import CODECS, DEFAULT_CODEC
from prefetch_rag.store.codecs.transform import for_encoding
from prefetch_rag.store.tensor_file import TensorFile
from prefetch_rag.training.reuse.examples import Example
from prefetch_rag.training.reuse.student import Student

# The two steps cost so many nats a token on the text of the fit, to first order.
# Other text loses up to twice as much.
KL, COARSE_KL = 0.001, 0.0052
# A step that costs more than this on held-out text is made finer.
MAX_HELD_OUT_KL = 0.002
MIN_BITS, MIN_COARSE_BITS, MAX_BITS = 0.8, 0.4, 5
# Other text leans on other planes, so their differences count for less than was seen.
TEMPER = 0.6


class CodecScore(NamedTuple):
    bytes_a_token: float
    kl: float


class Sensitivity:
    """This sums the KV's moments and its Fisher information over examples."""

    def __init__(self, student: Student, saved: TensorFile | None) -> None:
        self._student = student
        self.count, self._spread, self._fisher = 0, Spread(), torch.zeros(())
        if saved:
            sums = saved.tensors
            self.count, self._fisher = int(sums["examples"]), sums["fisher"]
            self._spread = Spread(int(sums["tokens"]), sums["sums"], sums["squares"])

    def tensors(self) -> dict[str, Tensor]:
        spread = self._spread
        counts = {"examples": torch.tensor(self.count), "tokens": torch.tensor(spread.count)}
        return counts | {"sums": spread.sums, "squares": spread.squares, "fisher": self._fisher}

    def add(self, example: Example) -> None:
        self._spread.add(
            example.kv[..., [at for run in example.stored.runs for at in run.positions], :]
        )
        kv = [each.float().clone().requires_grad_() for each in example.kv]
        logs = self._student.log_probabilities(example, kv)
        # With random signs, this gradient's outer product is the Fisher information in the mean.
        draw = torch.Generator().manual_seed(self.count)
        signs = torch.randint(2, logs.shape, generator=draw).to(logs) * 2 - 1
        gradients = torch.autograd.grad(
            logs, kv, (logs.detach() / 2).exp() * signs, materialize_grads=True
        )
        stale = torch.stack(gradients)[..., example.stored.stale, :]
        self._fisher = self._fisher + (stale.mT @ stale).cpu().double() / len(logs)
        self.count += 1

    def transform(self) -> TensorFile:
        return fit_to_fisher(self._spread, self._fisher / self.count)


def fit_to_fisher(spread: Spread, fisher: Tensor) -> TensorFile:
    traces = (each.diagonal(dim1=-2, dim2=-1).sum(-1) for each in (fisher, spread.covariance))
    weights = torch.mul(*traces).clamp_min(1e-20) ** (TEMPER - 1)
    fit = TransformFit(spread, fisher * weights[..., None, None])

    def step(kl: float, min_bits: float) -> float:
        found = largest_step(lambda step: fit.cost(step, fisher) / 2 <= kl)
        return min(max(found, fit.step_for(MAX_BITS)), fit.step_for(min_bits))

    return fit.transform("learned", step(KL, MIN_BITS), step(COARSE_KL, MIN_COARSE_BITS))


@torch.no_grad()
def score_codec(student: Student, transform: TensorFile, examples: Iterable[Example]) -> CodecScore:
    """Return the codec's size, and its KL from the same prompts with lossless entries."""
    codec, transform = CODECS[DEFAULT_CODEC], for_encoding(transform)
    kls, size, tokens = [], 0, 0
    for example in examples:
        decoded = example.kv.float().clone()
        for run in example.stored.runs:
            own = decoded[..., run.position : run.position + run.length, :]
            stored = codec.encode(own, transform)
            own[:] = codec.decode(codec.unpack(stored, transform), slice(None))
            size, tokens = size + sum(it.nbytes for it in stored.values()), tokens + run.length
        expected, found = (
            student.log_probabilities(example, list(kv)) for kv in (example.kv.float(), decoded)
        )
        kls.append(float((expected.exp() * (expected - found)).sum(-1).mean()))
    return CodecScore(size / tokens, mean(kls))


def made_finer(transform: TensorFile, kl: float) -> TensorFile:
    """Shrink steps that cost `kl` until they cost what is allowed. KL follows the squared step."""
    steps = {
        it: transform.tensors[it] * (MAX_HELD_OUT_KL / kl) ** 0.5 for it in ("step", "coarse_step")
    }
    return TensorFile(transform.tensors | steps, transform.metadata)
