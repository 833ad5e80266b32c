"""Our attention function takes rows at explicit positions, and writes their cache in place.

Query heads that share a KV head are stacked as extra rows, so no key or value is ever repeated.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.kv_layout import own_part
from prefetch_rag.scheduling.events import Preempted

# Each block of rows sees only the keys up to its last row, which skips the masked triangle.
CPU_BLOCK_ROWS = 64
# On a CPU, fewer stacked rows than this are bound by reading the keys, and one call beats four.
MIN_MATMUL_ROWS = 32

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]


class Queries(NamedTuple):
    """These are a layer's last queries, `[heads, rows, width]`, and how they weigh its keys."""

    rows: Tensor
    window: int | None
    weigh: Callable[[Tensor, Tensor], Tensor]


class Step:
    """A step is one sequence's part in a forward pass. It reaches `attend` as a keyword argument.

    Where the positions go back, another text begins, and overwrites the one before it in the cache.
    `copies`, laid out as the cache but with a place for each row, keeps the KV of all. The queries
    and some hidden states of the last `scored` rows are kept too.
    """

    def __init__(
        self,
        cache: KVCache,
        positions: list[int],
        should_preempt: Callable[[], bool] | None,
        copies: Tensor | None = None,
        scored: int = 0,
    ) -> None:
        self.cache = cache
        self.positions = positions
        self.should_preempt = should_preempt
        self.copies = copies
        self.scored = scored
        self.rough: frozenset[int] = frozenset()
        """A back end may compute these positions with less precision, unless they are scored."""
        self.is_greedy = False
        """A back end may then give the logits of unlikely tokens with less precision."""
        self.choose: Callable[[Tensor], Tensor] | None = None
        """A back end may call this with the scored rows' logits, and return its tokens too."""
        self.leaves: Sequence[int] = ()
        """The last rows stand at these positions. `positions` only says where their KV goes."""
        self.windows: set[int | None] = set()
        self.queries: dict[int, Queries] = {}
        self.hidden: dict[int, Tensor] = {}
        self.fill_signals: Callable[[Step], None] | None = None
        """A back end may leave `queries` and `hidden` to this, since most steps need neither."""
        self._block_rows = CPU_BLOCK_ROWS if cache.device.type == "cpu" else len(positions)
        self._blocks: dict[int | None, list[tuple[slice, slice, Tensor | None]]] = {}

    @property
    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return self.cache.layers

    @cached_property
    def index(self) -> Tensor:
        """Return the positions as a tensor on the cache's device."""
        return torch.tensor(self.positions, device=self.cache.device)

    def row_of(self, position: int) -> int:
        """Return a position's place among the scored rows."""
        return self.positions[-self.scored :].index(position)

    def scored_rows(self, rows: Tensor) -> Tensor:
        """Return the scored rows, as a copy if need be, so that a long step's can be freed."""
        return rows if rows.shape[-2] == self.scored else rows[..., -self.scored :, :].clone()

    def blocks(
        self, window: int | None, query: Tensor, kv_heads: int
    ) -> list[tuple[slice, slice, Tensor | None]]:
        """Return runs of rows, the keys that each run can see, and the mask between them."""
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


def scored_indices(steps: list[Step]) -> list[int]:
    """Return the places of the scored rows among the rows of all these steps."""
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
    """Weigh the keys as transformers' eager attention does."""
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
