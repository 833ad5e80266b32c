"""This module fits the codec's transform without gradients, for a model with no learned one.

Each head is held to the same relative error in its output. An error in a key moves that by what it
adds to the attention's score, and an error in a value by its share of the values' spread.
"""

import torch
from torch import Tensor

from prefetch_rag.model.kv_layout import own_part
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.transform_fit import Spread, TransformFit
from prefetch_rag.store.tensor_file import TensorFile

BITS, COARSE_BITS = 3.5, 2
# A key may stand this far before the query that reads it.
DISTANCES = (3, 29, 110, 290, 530, 910, 1700)


def quick_transform(spread: Spread, queries: Tensor) -> TensorFile:
    """Return the transform for KV of this spread. `queries` is a mean of `query_moments`."""
    variance = spread.covariance[:, 1].diagonal(dim1=-2, dim2=-1).sum(-1).clamp_min(1e-12)
    values = torch.eye(queries.shape[-1]) / variance[..., None, None]
    fit = TransformFit(spread, torch.stack([queries.double(), values], dim=1))
    return fit.transform("fitted", fit.step_for(BITS), fit.step_for(COARSE_BITS))


def query_moments(runtime: Runtime, sequence: TunedSequence, length: int) -> Tensor:
    """Return the moments of the queries last scored, as keys that are not rotated meet them.

    The sequence has `length` tokens. The result is `[layers, heads, width, width]`.
    """
    assert runtime.rotation
    shapes, own = runtime.backend.kv_shapes, sequence.queries()
    layers, _, heads, _, width = sequence.read(0, 0).shape
    rows = max(len(each) // shape[0] for each, shape in zip(own, shapes, strict=True))
    stacked = torch.zeros(layers, heads, rows * own[0].shape[1], width, device=runtime.device)
    for whole, each, (its_heads, its_width) in zip(stacked, own, shapes, strict=True):
        part = each.reshape(its_heads, -1, its_width) / its_width**0.5
        own_part(whole, its_heads, its_width)[:, : part.shape[1]] = part
    distances = torch.tensor(DISTANCES)[torch.arange(stacked.shape[2]) % len(DISTANCES)]
    runtime.rotation.rotate_(stacked, *runtime.rotation.tables(distances - length))
    return (stacked.mT @ stacked / stacked.shape[2]).cpu()
