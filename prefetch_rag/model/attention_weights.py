"""A row's attention over the cache is worked out after its step and on demand."""

from itertools import groupby

import torch
from torch import Tensor

from prefetch_rag.model.attention import Step
from prefetch_rag.model.kv_cache import KEYS


def attention_of(step: Step, layer: int, position: int) -> Tensor:
    """Return a row's weights as `[heads, keys]`, for the keys that it sees. The last is its own."""
    query, window, weigh = step.queries[layer]
    keys = step.cache.side(KEYS, slice(layer, layer + 1), _seen(position, window))[0]
    stacked = query[:, step.row_of(position)].reshape(len(keys), -1, keys.shape[-1])
    return weigh(stacked, keys).float().flatten(0, 1)


def attention_weights(step: Step, position: int) -> Tensor:
    """Return the root mean square of each key's weight, over the later half of the layers.

    A few sharp heads do the copying, and a plain mean would drown them.
    """
    layers = range(len(step.queries) // 2, len(step.queries))
    squares = torch.zeros(position + 1, device=step.cache.device)
    for _, alike in groupby(layers, lambda layer: step.queries[layer][1:]):
        run = list(alike)
        if len(run) > 1:
            weights = _of_layers(step, run, position)
        else:
            weights = attention_of(step, run[0], position)
        squares[-weights.shape[1] :] += weights.square().mean(0) * len(run)
    return (squares / len(layers)).sqrt()


def _of_layers(step: Step, layers: list[int], position: int) -> Tensor:
    """Return the attention of like layers from one product, which saves a GPU many launches."""
    _, window, weigh = step.queries[layers[0]]
    keys = step.cache.side(KEYS, slice(layers[0], layers[-1] + 1), _seen(position, window))
    queries = torch.stack([step.queries[each].rows for each in layers])[:, :, step.row_of(position)]
    return weigh(queries.reshape(*keys.shape[:2], -1, keys.shape[-1]), keys).float().flatten(0, 2)


def _seen(position: int, window: int | None) -> slice:
    return slice(max(0, position + 1 - window) if window else 0, position + 1)
