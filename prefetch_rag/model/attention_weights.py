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


def attention_weights(step: Step, position: int) -> Tensor:
    """Return the root mean square of each key's weight, over the later half of the layers.

    A few sharp heads do the copying, and a plain mean would drown them.
    """
    layers = range(len(step.queries) // 2, len(step.queries))
    squares = torch.zeros(position + 1, device=step.cache.device)
    for layer in layers:
        weights = attention_of(step, layer, position)
        squares[-weights.shape[1] :] += weights.square().mean(0)
    return (squares / len(layers)).sqrt()
