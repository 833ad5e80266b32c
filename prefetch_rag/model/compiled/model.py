"""A model's forward pass on the kernels. It reads bf16 weights where they lie."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prefetch_rag.model.attention import GiveWay, Queries, Step
from prefetch_rag.model.compiled.binding import Kernels, Rows, address, packed_floats
from prefetch_rag.model.compiled.weights import as_layer, as_matrix, norm_weight
from prefetch_rag.model.inner import band


class CompiledModel(nn.Module):
    dtype = torch.bfloat16
    device = torch.device("cpu")

    def __init__(self, model: Any, kernels: Kernels, is_int8: bool) -> None:
        super().__init__()
        self.kernels = kernels
        self.config = copy.deepcopy(model.config)
        self.rotary = copy.deepcopy(model.model.rotary_emb)
        self._embeddings = model.model.embed_tokens.weight.detach()
        self._layers = [as_layer(layer, is_int8) for layer in model.model.layers]
        self._norm, self._head = norm_weight(model.model.norm), as_matrix(model.lm_head, is_int8)
        self._weighers = [partial(kernels.weigh_keys, layer.scaling) for layer in self._layers]
        first = self._layers[0]
        sizes = (first.query.inputs, first.query.outputs, 2 * first.key.outputs, first.up.outputs)
        self._widest = max(sizes)
        # Kept between steps: fresh memory costs a page fault every 4 KB.
        self._scratch = torch.empty(3, 0)

    def forward(self, tokens: list[int], step: Step, shift: int) -> Tensor:
        """The logits of the step's watched rows."""
        hidden = nn.functional.embedding(torch.tensor(tokens), self._embeddings).float()
        rows, keep = self._rows(hidden, step, shift), step.watched
        layers, first = len(self._layers), self._layers[0]
        queries = hidden.new_empty(layers, keep, first.query.outputs // first.width, first.width)
        by_head, watched_layers = queries.transpose(1, 2), band(layers)
        for number, layer in enumerate(self._layers):
            if step.gives_way and step.gives_way():
                raise GiveWay
            copies = None if step.copies is None else step.copies[number]
            # Of the last layer, the other rows need only their KV.
            wanted = len(tokens) - keep if number == layers - 1 else 0
            tensors = (step.layers[number][0], copies, watched := by_head[number])
            self.kernels.run_layer(layer, rows, *map(address, tensors), wanted)
            step.windows.add(window := layer.window or None)
            if keep:
                step.queries[number] = Queries(watched, window, self._weighers[number])
                if number in watched_layers:
                    step.hidden[number] = hidden[-keep:].clone()
        if not keep:
            return torch.empty(0)
        return self.kernels.multiply(self._head, hidden[-keep:], self._norm, first.epsilon)

    def _rows(self, hidden: Tensor, step: Step, shift: int) -> Rows:
        floats = max(packed_floats(len(hidden), self._widest), len(hidden) * self._widest)
        if floats > self._scratch.shape[1]:
            self._scratch = hidden.new_empty(3, floats)
        cos, sin = (table.contiguous() for table in self.rotary(hidden, step.index[None] + shift))
        packed, first, second = self._scratch
        return Rows(
            positions=step.index,
            cos=cos,
            sin=sin,
            hidden=hidden,
            packed=packed,
            first=first,
            second=second,
            count=len(hidden),
            watched=step.watched,
            capacity=step.layers[0][0].shape[2],
            threads=torch.get_num_threads(),
        )
