"""Our attention function: rows at explicit positions, over a cache that is written in place.

Query heads that share a KV head are stacked as extra rows, so no key or value is ever repeated.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prefetch_rag.model.copy_stream import CopyStream
from prefetch_rag.scheduling.events import Preempted

# Each block of rows sees only the keys up to its last row, which skips the masked triangle.
CPU_BLOCK_ROWS = 64
# On a CPU, fewer stacked rows than this are bound by reading the keys, and one call beats four.
MIN_MATMUL_ROWS = 32

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]


class Queries(NamedTuple):
    """One layer's last rows, `[heads, rows, width]`, and how it weighs keys for them."""

    rows: Tensor
    window: int | None
    weigh: Callable[[Tensor, Tensor], Tensor]


class Step:
    """One sequence's part in a forward pass. It reaches `attend` in a keyword argument.

    Where the positions go back, another text begins, and overwrites the one before it in the
    cache. `copies`, laid out as the cache but with a place for each row, keeps the KV of all.
    The queries and some hidden states of the last `watched` rows are kept too.
    """

    def __init__(
        self,
        layers: list[tuple[Tensor, Tensor]],
        positions: list[int],
        should_preempt: Callable[[], bool] | None,
        copies: Tensor | None = None,
        scored: int = 0,
    ) -> None:
        device = layers[0][0].device
        self.layers = layers
        self.positions = positions
        self.should_preempt = should_preempt
        self.copies = copies
        self.scored = scored
        self.index = torch.tensor(positions, device=device)
        self.copy_stream: CopyStream | None = None
        self.windows: set[int | None] = set()
        self.queries: dict[int, Queries] = {}
        self.hidden: dict[int, Tensor] = {}
        self._block_rows = CPU_BLOCK_ROWS if device.type == "cpu" else len(positions)
        self._blocks: dict[int | None, list[tuple[slice, slice, Tensor | None]]] = {}

    def row_of(self, position: int) -> int:
        """Among the watched rows."""
        return self.positions[-self.scored :].index(position)

    def scored_rows(self, rows: Tensor) -> Tensor:
        """A copy where there are more, so that a long step's tensors are not kept alive."""
        return rows if rows.shape[-2] == self.scored else rows[..., -self.scored :, :].clone()

    def blocks(
        self, window: int | None, query: Tensor, kv_heads: int
    ) -> list[tuple[slice, slice, Tensor | None]]:
        """Runs of rows, the keys that they can see, and the mask between them."""
        if window not in self._blocks:
            self.windows.add(window)
            self._blocks[window] = [
                self._block(rows, window, query, kv_heads) for rows in self._runs()
            ]
        return self._blocks[window]

    def _runs(self) -> Iterator[slice]:
        start = 0
        for row, (before, at) in enumerate(pairwise(self.positions), start=1):
            if at <= before or row - start == self._block_rows:
                yield slice(start, row)
                start = row
        yield slice(start, None)

    def _block(
        self, rows: slice, window: int | None, query: Tensor, kv_heads: int
    ) -> tuple[slice, slice, Tensor | None]:
        positions = self.positions[rows]
        seen = slice(max(0, positions[0] - window + 1) if window else 0, positions[-1] + 1)
        mask = self._mask(rows, seen, window, query, kv_heads) if len(positions) > 1 else None
        return rows, seen, mask

    def _mask(
        self, rows: slice, seen: slice, window: int | None, query: Tensor, kv_heads: int
    ) -> Tensor:
        distance = self.index[rows, None] - torch.arange(seen.start, seen.stop, device=query.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return mask.repeat(query.shape[1] // kv_heads, 1)


def own_part(kv: Tensor, heads: int, width: int) -> Tensor:
    """A layer's part of `[..., heads, rows, width]`, which is as large as the largest layer's.

    A narrower layer takes every n-th channel, so that RoPE pairs the same places in all layers.
    """
    return kv[..., :heads, :, :: kv.shape[-1] // width]


def scored_indices(steps: list[Step]) -> list[int]:
    """Among the rows of all these steps, one after another."""
    ends = accumulate(len(step.positions) for step in steps)
    pairs = zip(steps, ends, strict=True)
    return [row for step, end in pairs for row in range(end - step.scored, end)]


def by_step(steps: list[Step], rows: Tensor) -> Sequence[Tensor]:
    return rows.split([len(step.positions) for step in steps], -2) if len(steps) > 1 else [rows]


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    steps: list[Step],
    **options: Any,
) -> tuple[Tensor, None]:
    parts = zip(steps, *(by_step(steps, each) for each in (query, key, value)), strict=True)
    outputs = [output for part in parts for output in _attend(module, *part, **options)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


def _attend(
    module: Any,
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    kernel: Kernel,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> list[Tensor]:
    if step.should_preempt and step.should_preempt():
        raise Preempted
    if step.copy_stream:
        step.copy_stream.wait_for(module.layer_idx)
    keys, values = step.layers[module.layer_idx]
    if step.copies is None:
        keys.index_copy_(2, step.index, key)
        values.index_copy_(2, step.index, value)
    else:
        own_part(step.copies[module.layer_idx], *key.shape[1::2]).copy_(torch.cat([key, value]))
    heads, width = query.shape[1], query.shape[3]
    scaling = width**-0.5 if scaling is None else scaling
    if step.scored:
        weigh = partial(key_weights, mask=None, scaling=scaling, softcap=softcap, sinks=s_aux)
        step.queries[module.layer_idx] = Queries(step.scored_rows(query[0]), sliding_window, weigh)

    outputs = []
    for rows, seen, mask in step.blocks(sliding_window, query, keys.shape[1]):
        if step.copies is not None:
            keys.index_copy_(2, step.index[rows], key[:, :, rows])
            values.index_copy_(2, step.index[rows], value[:, :, rows])
        stacked = query[:, :, rows].reshape(1, keys.shape[1], -1, width)
        operands = (stacked, keys[:, :, seen], values[:, :, seen], mask, scaling)
        if softcap or s_aux is not None:
            output = _by_matmul(*operands, softcap, s_aux)
        else:
            is_few = stacked.is_cpu and stacked.shape[2] < MIN_MATMUL_ROWS
            output = (_fused if is_few else kernel)(*operands)
        outputs.append(output.reshape(1, heads, -1, width).transpose(1, 2))
    return outputs


def _fused(
    stacked: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scaling: float
) -> Tensor:
    return scaled_dot_product_attention(stacked, keys, values, mask, scale=scaling)


def _by_matmul(
    stacked: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scaling: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    return key_weights(stacked, keys, mask, scaling, softcap, sinks) @ values


def key_weights(
    stacked: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The arithmetic of transformers' eager attention."""
    scores = (stacked * scaling) @ keys.mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores += mask
    if sinks is None:
        return scores.softmax(-1)
    by_row = sinks.repeat_interleave(scores[..., 0].numel() // len(sinks)).to(scores.dtype)
    with_sinks = torch.cat([scores, by_row.view(*scores.shape[:-1], 1)], dim=-1)
    return with_sinks.softmax(-1)[..., :-1]


# On some CPUs torch's fused kernel does not use the bf16 instructions, and its matmul does.
KERNELS: dict[str, Kernel] = {"fused": _fused, "matmul": _by_matmul}
