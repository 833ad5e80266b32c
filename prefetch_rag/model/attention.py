"""Our attention function: rows at explicit positions, over a cache that is written in place.

Query heads that share a KV head are stacked as extra rows, so no key or value is ever repeated.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

NAME = "prefetch_rag"
# Each block of rows sees only the keys up to its last row, which skips the masked triangle.
CPU_BLOCK_ROWS = 64


@dataclass
class Focus:
    """Sums the attention that each position gets from the rows at `start` and later."""

    start: int
    layers: range
    received: Tensor


class Step:
    """One forward pass. It reaches `attend` through the model's keyword arguments."""

    def __init__(
        self, layers: list[tuple[Tensor, Tensor]], positions: list[int], focus: Focus | None
    ) -> None:
        device = layers[0][0].device
        self.layers = layers
        self.positions = positions
        self.index = torch.tensor(positions, device=device)
        self.focus = focus
        self.windows: set[int | None] = set()
        self._block_rows = CPU_BLOCK_ROWS if device.type == "cpu" else len(positions)
        self._blocks: dict[int | None, list[tuple[slice, slice, Tensor | None]]] = {}

    def blocks(self, window: int | None, query: Tensor) -> list[tuple[slice, slice, Tensor | None]]:
        """Runs of rows, the keys that they can see, and the mask between them."""
        if window not in self._blocks:
            self.windows.add(window)
            starts = range(0, len(self.positions), self._block_rows)
            self._blocks[window] = [
                self._block(slice(start, start + self._block_rows), window, query)
                for start in starts
            ]
        return self._blocks[window]

    def _block(
        self, rows: slice, window: int | None, query: Tensor
    ) -> tuple[slice, slice, Tensor | None]:
        positions = self.positions[rows]
        seen = slice(max(0, positions[0] - window + 1) if window else 0, positions[-1] + 1)
        if len(positions) == 1:
            return rows, seen, None
        distance = self.index[rows, None] - torch.arange(seen.start, seen.stop, device=query.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return rows, seen, mask.repeat(query.shape[1] // self.layers[0][0].shape[1], 1)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    step: Step,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    keys, values = step.layers[module.layer_idx]
    keys.index_copy_(2, step.index, key)
    values.index_copy_(2, step.index, value)
    _, heads, _, width = query.shape
    scaling = width**-0.5 if scaling is None else scaling
    focus = step.focus if step.focus and module.layer_idx in step.focus.layers else None

    outputs = []
    for rows, seen, mask in step.blocks(sliding_window, query):
        stacked = query[:, :, rows].reshape(1, keys.shape[1], -1, width)
        if focus or softcap or s_aux is not None:
            weights = _weights(stacked, keys[:, :, seen], mask, scaling, softcap, s_aux)
            output = weights @ values[:, :, seen]
            if focus:
                by_row = weights.view(heads, -1, weights.shape[-1])
                focus.received[seen] += by_row.sum(0)[step.index[rows] >= focus.start].sum(0)
        else:
            output = scaled_dot_product_attention(
                stacked, keys[:, :, seen], values[:, :, seen], mask, scale=scaling
            )
        outputs.append(output.reshape(1, heads, -1, width).transpose(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


def _weights(
    stacked: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = (stacked * scaling) @ keys.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores += mask
    if sinks is None:
        return scores.softmax(-1)
    by_row = sinks.repeat_interleave(scores[..., 0].numel() // len(sinks)).to(scores.dtype)
    with_sinks = torch.cat([scores, by_row.view(*scores.shape[:-1], 1)], dim=-1)
    return with_sinks.softmax(-1)[..., :-1].contiguous()
