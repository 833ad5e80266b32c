"""This module shows what a row looked like in the layers at 30-45% of its depth."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prefetch_rag.model.attention import Step, by_step
from prefetch_rag.model.attention_weights import attention_of
from prefetch_rag.model.kv_cache import VALUES

RECENT_KEYS = 16


def band(layers: int) -> range:
    first = int(0.30 * layers)
    return range(first, max(first + 1, int(0.45 * layers)))


def watch_hidden_states(modules: Any) -> None:
    """Make the band's layers leave their output in each step that scores rows."""
    count = modules.config.get_text_config().num_hidden_layers
    lists = (each for each in modules.modules() if isinstance(each, nn.ModuleList))
    if layers := next((each for each in lists if len(each) == count), None):
        for layer in band(count):
            layers[layer].register_forward_hook(partial(_keep, layer), with_kwargs=True)


def _keep(layer: int, _module: Any, _inputs: Any, options: dict[str, Any], output: Any) -> None:
    if steps := options.get("steps"):
        hidden = (output[0] if isinstance(output, tuple) else output).flatten(0, -2)
        for step, rows in zip(steps, by_step(steps, hidden), strict=True):
            if step.scored:
                step.hidden[layer] = step.scored_rows(rows)


def inner_state(step: Step, position: int) -> Tensor:
    """Return the band's mean hidden state, and the values and attention of its outer two layers.

    Attention is four numbers a head: its entropy, its peak, and its weight on the first key and
    on the latest ones. Each layer of it reads all the keys again, which is why two must do.
    """
    hidden = torch.stack([rows[step.row_of(position)] for rows in step.hidden.values()])
    outer = min(step.hidden), max(step.hidden)
    parts = [hidden.float().mean(0)]
    own = slice(position, position + 1)
    parts += [step.cache.side(VALUES, slice(it, it + 1), own).flatten() for it in outer]
    for layer in outer:
        weights = attention_of(step, layer, position)
        spread = -(weights * (weights + 1e-12).log()).sum(-1)
        parts += [spread, weights.amax(-1), weights[:, 0], weights[:, -RECENT_KEYS:].sum(-1)]
    return torch.cat(parts).cpu()
