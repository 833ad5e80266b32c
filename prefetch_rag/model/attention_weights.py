"""A row's attention over the cache, worked out after its step and on demand."""

import torch
from torch import Tensor

from prefetch_rag.model.attention import Step


def attention_of(step: Step, layer: int, position: int) -> Tensor:
    """`[heads, keys]`, for the keys that the row can see. The last is its own."""
    query, window, weigh = step.queries[layer]
    start = max(0, position + 1 - window) if window else 0
    keys = step.layers[layer][0][0, :, start : position + 1]
    stacked = query[:, step.row_of(position)].reshape(len(keys), -1, keys.shape[-1])
    return weigh(stacked, keys).float().flatten(0, 1)


def attention_weights(step: Step, position: int, head_weights: Tensor | None = None) -> Tensor:
    """The root mean square of each key's weight: a few sharp heads do the copying, and a plain
    mean would drown them. Without `[layers, heads]` weights, over the later half of the layers."""
    if head_weights is None:
        layers, heads = len(step.queries), len(step.queries[0].rows)
        head_weights = torch.zeros(layers, heads)
        head_weights[layers // 2 :] = 1 / ((layers - layers // 2) * heads)
    squares = torch.zeros(position + 1, device=step.index.device)
    for layer in head_weights.any(1).nonzero()[:, 0].tolist():
        weights = attention_of(step, layer, position)
        squares[-weights.shape[1] :] += head_weights[layer].to(weights) @ weights.square()
    return squares.sqrt()
