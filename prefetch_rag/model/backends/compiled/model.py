"""A model's forward pass on the kernels. It reads bf16 weights where they lie."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prefetch_rag.model.attention import Queries, Step, scored_indices
from prefetch_rag.model.backends.compiled.binding import Kernels, Rows, address, packed_floats
from prefetch_rag.model.backends.compiled.weights import as_layer, as_matrix, norm_weight
from prefetch_rag.model.hidden_states import band
from prefetch_rag.scheduling.events import Preempted


class CompiledModel(nn.Module):
    dtype = torch.bfloat16
    device = torch.device("cpu")

    def __init__(self, model: Any, kernels: Kernels, is_int8: bool) -> None:
        super().__init__()
        self.kernels = kernels
        self.config = copy.deepcopy(model.config)
        self.rotary = copy.deepcopy(model.model.rotary_emb)
        self._embeddings = model.model.embed_tokens.weight.detach()
        self._layers = [as_layer(*each, is_int8) for each in enumerate(model.model.layers)]
        self._norm, self._head = norm_weight(model.model.norm), as_matrix(model.lm_head, is_int8)
        self._weighers = [partial(kernels.weigh_keys, layer.scaling) for layer in self._layers]
        first = self._layers[0]
        sizes = (first.query.inputs, first.query.outputs, 2 * first.key.outputs, first.up.outputs)
        self._widest = max(sizes)
        # Kept between steps: fresh memory costs a page fault every 4 KB.
        self._scratch = torch.empty(3, 0)

    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        """The logits of the steps' watched rows."""
        # Those go last, because of the last layer the other rows need only their KV.
        scored = scored_indices(steps)
        order = torch.tensor([*sorted(set(range(len(tokens))).difference(scored)), *scored])
        hidden = nn.functional.embedding(torch.tensor(tokens)[order], self._embeddings).float()
        keep, layers, first = len(scored), len(self._layers), self._layers[0]
        rows = self._rows(hidden, steps, order, keep, shift)
        queries = hidden.new_empty(layers, keep, first.query.outputs // first.width, first.width)
        states, copies = {}, steps[0].copies
        for number, layer in enumerate(self._layers):
            if any(step.should_preempt and step.should_preempt() for step in steps):
                raise Preempted
            wanted = len(tokens) - keep if number == layers - 1 else 0
            tensors = (None if copies is None else copies[number], queries[number])
            self.kernels.run_layer(layer, rows, *map(address, tensors), wanted)
            if keep and number in band(layers):
                states[number] = hidden[-keep:].clone()
        self._leave_signals(steps, queries, states)
        if not keep:
            return torch.empty(0)
        return self.kernels.multiply(self._head, hidden[-keep:], self._norm, first.epsilon)

    def _leave_signals(self, steps: list[Step], queries: Tensor, states: dict[int, Tensor]) -> None:
        start, windows = 0, [layer.window or None for layer in self._layers]
        for step in steps:
            own, start = slice(start, start + step.scored), start + step.scored
            by_head = queries[:, own].transpose(1, 2)
            step.queries = dict(enumerate(map(Queries, by_head, windows, self._weighers)))
            step.hidden = {number: rows[own] for number, rows in states.items()}
            step.windows.update(windows)

    def _rows(
        self, hidden: Tensor, steps: list[Step], order: Tensor, keep: int, shift: int
    ) -> Rows:
        floats = max(packed_floats(len(hidden), self._widest), len(hidden) * self._widest)
        if floats > self._scratch.shape[1]:
            self._scratch = hidden.new_empty(3, floats)
        caches = [step.layers[0][0] for step in steps for _ in step.positions]
        positions = torch.cat([step.index for step in steps])[order]
        cos, sin = (table.contiguous() for table in self.rotary(hidden, positions[None] + shift))
        packed, first, second = self._scratch
        return Rows(
            positions=positions,
            capacities=torch.tensor([cache.shape[2] for cache in caches])[order],
            caches=torch.tensor([cache.data_ptr() for cache in caches])[order],
            cos=cos,
            sin=sin,
            hidden=hidden,
            packed=packed,
            first=first,
            second=second,
            count=len(hidden),
            watched=keep,
            threads=torch.get_num_threads(),
        )
