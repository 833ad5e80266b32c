"""This module runs a model's forward pass on the kernels."""

import copy
from ctypes import addressof
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prefetch_rag.model.attention import Queries, Step, scored_indices
from prefetch_rag.model.backends.compiled.binding import (
    Format,
    Kernels,
    Layer,
    Matrix,
    Norm,
    Rows,
    packed_floats,
)
from prefetch_rag.model.backends.compiled.families import (
    ACTIVATIONS,
    FAMILIES,
    Linear,
    activation_of,
    linears_of,
    multiplier_of,
    window_of,
)
from prefetch_rag.model.backends.compiled.stand_ins import KernelLinear
from prefetch_rag.model.backends.compiled.weights import (
    coarse_head,
    format_of,
    own_matrix,
    quantised_matrices,
)
from prefetch_rag.model.copying import without_peft_wrapper
from prefetch_rag.model.hidden_states import band
from prefetch_rag.scheduling.events import Preempted

# A step of more rows than this returns to Python behind each layer, where it may be preempted.
UNBROKEN_ROWS = 16


class CompiledModel(nn.Module):
    def __init__(
        self, model: Any, kernels: Kernels, format: Format | None = None, kept: Path | None = None
    ) -> None:
        """Lay a model out for the kernels.

        With a `format`, the weights are quantised, or read from where they are `kept`.
        """
        super().__init__()
        model = without_peft_wrapper(model)
        self.kernels = kernels
        # The KV has this dtype. For a GGUF file it is fp16, as in llama.cpp.
        is_fp16 = model.dtype == torch.float16 or isinstance(model.lm_head, KernelLinear)
        self.dtype = torch.float16 if is_fp16 else torch.bfloat16
        self.config = copy.deepcopy(model.config)
        self.rotary = copy.deepcopy(model.model.rotary_emb)
        self._family = FAMILIES[self.config.model_type]
        self._layer_types: list[str] = getattr(self.rotary, "layer_types", [])
        self._embed = model.model.embed_tokens.forward
        self._embedding_scale = multiplier_of(self.config, "embedding_multiplier")
        # The output layer is linear, so the norm before it can scale the logits.
        final_norm = model.model.get_submodule(self._family.final_norm)
        self._norm = self._as_norm(final_norm, 1 / multiplier_of(self.config, "logits_scaling"))

        parts = [linears_of(layer, self.config) for layer in model.model.layers]
        *matrices, last = _as_matrices(
            [*parts, {"head": Linear(model.lm_head)}], kernels, format, kept
        )
        self._head = last["head"]
        self._coarse_head = None if format else coarse_head(model, kernels, kept)
        self.formats = {Format(it.format) for each in matrices for it in each.values()}
        self.rounds_inputs_to_bytes = max(self.formats) >= Format.INT8
        self.has_rough_rows = kernels.gains_by_rough_rows(self.formats)
        self._layers = list(map(self._as_layer, range(len(parts)), model.model.layers, matrices))
        self._array = (Layer * len(parts))(*self._layers)
        self._weighers = [partial(kernels.weigh_keys, layer.scaling) for layer in self._layers]
        self._windows = [layer.window or None for layer in self._layers]
        first = self._layers[0]
        sizes = (first.query.inputs, first.query.outputs, 2 * first.key.outputs, first.up.outputs)
        self._widest = max(sizes)
        # This is kept between steps, because fresh memory costs a page fault every 4 KB.
        self._scratch = torch.empty(4, 0)

    def _as_norm(self, norm: Any, scale: float = 1) -> Norm:
        bias = getattr(norm, "bias", None)
        return Norm(
            weight=(norm.weight.detach().float() + self._family.norm_offset) * scale,
            bias=None if bias is None else bias.detach().float().contiguous(),
            epsilon=norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
        )

    def _as_layer(self, number: int, layer: Any, matrices: dict[str, Matrix]) -> Layer:
        attention, family = layer.self_attn, self._family
        table = self._layer_types.index(attention.layer_type) if self._layer_types else 0
        return Layer(
            **matrices,
            **{name: self._as_norm(layer.get_submodule(at)) for name, at in family.norms.items()},
            scaling=attention.scaling,
            branch_scale=multiplier_of(self.config, "residual_multiplier"),
            number=number,
            width=attention.head_dim,
            window=window_of(attention, self.config) or 0,
            activation=ACTIVATIONS[activation_of(self.config)],
            table=table if getattr(attention, "use_rope", True) else -1,
            is_fp16=self.dtype == torch.float16,
            is_parallel=family.is_parallel,
        )

    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        """Compute the rows, and return the logits of the steps' scored rows."""
        rows = self._rows(tokens, steps, shift)
        stride = rows.depth if rows.count <= UNBROKEN_ROWS else 1
        for start in range(0, rows.depth, stride):
            if any(step.should_preempt and step.should_preempt() for step in steps):
                raise Preempted
            rows.start, rows.stop = start, start + stride
            self.kernels.run(rows)
        self._leave_signals(steps, rows.held["queries"], states := rows.held["states"])
        if not rows.watched:
            return torch.empty(0)
        return self._logits(states[-1], [it.is_greedy for it in steps for _ in range(it.scored)])

    def _logits(self, states: Tensor, are_greedy: list[bool]) -> Tensor:
        score = partial(self.kernels.multiply, self._head, norm=self._norm)
        if not (self._coarse_head and any(are_greedy)):
            return score(states)
        if all(are_greedy):
            return score(states, coarse=self._coarse_head)
        logits, greedy = states.new_empty(len(states), self._head.outputs), torch.tensor(are_greedy)
        logits[greedy] = score(states[greedy], coarse=self._coarse_head)
        logits[~greedy] = score(states[~greedy])
        return logits

    def _leave_signals(self, steps: list[Step], queries: Tensor, states: Tensor) -> None:
        start = 0
        for step in steps:
            own, start = slice(start, start + step.scored), start + step.scored
            by_head = queries[:, own].transpose(1, 2)
            step.queries = dict(enumerate(map(Queries, by_head, self._windows, self._weighers)))
            step.hidden = {number: states[number, own] for number in band(len(states))}
            step.windows.update(self._windows)

    def _rows(self, tokens: list[int], steps: list[Step], shift: int) -> Rows:
        # The scored rows go last, because of the last layer the others need only their KV.
        scored = scored_indices(steps)
        others = sorted(set(range(len(tokens))).difference(scored))
        is_rough = [self.has_rough_rows and at in it.rough for it in steps for at in it.positions]
        rough = [row for row in others if is_rough[row]]
        order = [*rough, *(row for row in others if not is_rough[row]), *scored]
        own = [(at, step.layers[0][0]) for step in steps for at in step.positions]
        columns = [
            (own[row][0], own[row][1].shape[2], own[row][1].data_ptr(), tokens[row])
            for row in order
        ]
        positions, capacities, caches, ids = torch.tensor(columns).T.contiguous()
        hidden = self._embed(ids).detach().float() * self._embedding_scale
        cos, sin = self._tables(hidden, positions[None] + shift)

        floats = max(packed_floats(len(hidden), self._widest), len(hidden) * self._widest)
        if floats > self._scratch.shape[1]:
            self._scratch = hidden.new_empty(4, floats)
        depth, layer = len(self._layers), self._layers[0]
        heads = layer.query.outputs // layer.width
        return Rows(
            layers=addressof(self._array),
            positions=positions,
            capacities=capacities,
            caches=caches,
            cos=cos,
            sin=sin,
            hidden=hidden,
            **dict(zip(("packed", "first", "second", "third"), self._scratch, strict=True)),
            copies=steps[0].copies,
            queries=hidden.new_empty(depth, len(scored), heads, layer.width),
            states=hidden.new_empty(depth, len(scored), hidden.shape[1]),
            depth=depth,
            count=len(hidden),
            watched=len(scored),
            rough=len(rough),
            pairs=cos.shape[-1],
        )

    def _tables(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """Return cos and sin, each `[tables, rows, pairs]`."""
        kinds = [[kind] for kind in self._layer_types] or [[]]
        tables = torch.stack([torch.cat(self.rotary(hidden, positions, *it)) for it in kinds], 1)
        return tables[..., : tables.shape[-1] // 2].contiguous()


def _as_matrices(
    parts: list[dict[str, Linear]], kernels: Kernels, format: Format | None, kept: Path | None
) -> list[dict[str, Matrix]]:
    if format is None:
        return [{name: own_matrix(it) for name, it in each.items()} for each in parts]
    linears = [(it, format_of(name, format)) for each in parts for name, it in each.items()]
    matrices = quantised_matrices(linears, kernels, kept)
    return [{name: next(matrices) for name in each} for each in parts]
