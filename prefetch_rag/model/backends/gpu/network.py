"""This forward pass runs on the kernels. It reads no value on the host, so a graph holds it."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.families import (
    FAMILIES,
    activation_of,
    linears_of,
    multiplier_of,
    window_of,
)
from prefetch_rag.model.backends.gpu.attending import Heads, attend, rotate_and_write
from prefetch_rag.model.backends.gpu.batches import MAX_SCORED, Inputs
from prefetch_rag.model.backends.gpu.devices import Device
from prefetch_rag.model.backends.gpu.projections import Projections
from prefetch_rag.model.backends.gpu.rowwise import (
    Norm,
    activate,
    add_and_normalise,
    summarise,
)
from prefetch_rag.model.hidden_states import band
from prefetch_rag.model.kv_layout import kv_heads
from prefetch_rag.model.placement import device_of
from prefetch_rag.model.scores import SUMMARY_WIDTH


class Layer(NamedTuple):
    attention_inputs: Projections
    attention_output: Projections
    mlp_inputs: Projections
    mlp_output: Projections
    norms: dict[str, Norm]
    """These are the norms that the family has, under the names that it gives them."""
    scaling: float
    window: int | None
    table: str | None
    """This names its rotary table, if it rotates."""


class Outputs(NamedTuple):
    """A step leaves these of its scored rows. Every step overwrites the same tensors."""

    logits: Tensor
    """They are `[rows, vocabulary]`."""
    queries: Tensor
    """They are `[layers, rows, heads, width]`."""
    hidden: Tensor
    """They are `[layers of the band, rows, hidden size]`."""


class Network:
    def __init__(self, model: Any, device: Device, borrowed: Container[int]) -> None:
        """Wrap `model`, our copy of the modules. Weights at `borrowed` addresses are the user's."""
        config, base, where = model.config, model.model, device_of(model)
        self._family, self._device = FAMILIES[config.model_type], device
        self._embed, self._head = base.embed_tokens, model.lm_head
        self._is_gelu = activation_of(config) != "silu"
        self._embedding_scale = multiplier_of(config, "embedding_multiplier")
        self._branch_scale = multiplier_of(config, "residual_multiplier")
        # The output layer is linear, so the norm before it can scale the logits.
        final_norm = base.get_submodule(self._family.final_norm)
        self._norm = self._as_norm(final_norm, 1 / multiplier_of(config, "logits_scaling"))
        self._tables = _rotary_tables(base.rotary_emb, where)
        self.heads = heads = Heads(config.num_attention_heads, *kv_heads(config))
        self.layers = [self._as_layer(layer, config, borrowed) for layer in base.layers]
        self.band = band(len(self.layers))
        self.windows = {layer.window for layer in self.layers}

        blank = torch.zeros(1, config.hidden_size, dtype=model.dtype, device=where)
        self.outputs = Outputs(
            blank.new_zeros(MAX_SCORED, self._head(blank).shape[1], dtype=torch.float32),
            blank.new_zeros(len(self.layers), MAX_SCORED, heads.queries, heads.width),
            blank.new_zeros(len(self.band), MAX_SCORED, config.hidden_size, dtype=torch.float32),
        )
        self.summaries = blank.new_zeros(MAX_SCORED, SUMMARY_WIDTH, dtype=torch.float32)
        """These are all that the host reads of the scored rows."""

    def forward(self, array: Tensor, rows: int) -> Tensor:
        """Compute the rows that `batches.pack` has laid out, and return `summaries`."""
        inputs = Inputs(*array[:, :rows])
        scored, tables = inputs.scored[:MAX_SCORED], self._turns(inputs.turns)
        branch, branch_norm, scale = self._embed(inputs.tokens), None, self._embedding_scale
        residual = torch.zeros_like(branch, dtype=torch.float32)
        mixed = branch.new_zeros(rows, self.heads.queries * self.heads.width)
        for number, layer in enumerate(self.layers):
            norm = layer.norms["attention_norm"]
            residual, normed = add_and_normalise(residual, branch, branch_norm, scale, norm)
            self._watch(number - 1, residual, scored)
            self._attend(number, normed, inputs, tables.get(layer.table), mixed)
            (branch,), scale = layer.attention_output(mixed), self._branch_scale
            if self._family.is_parallel:
                branch = branch + self._feed_forward(layer, normed)
            else:
                after, norm = layer.norms.get("after_attention"), layer.norms["mlp_norm"]
                residual, normed = add_and_normalise(residual, branch, after, scale, norm)
                branch = self._feed_forward(layer, normed)
            branch_norm = layer.norms.get("after_mlp")
        residual, normed = add_and_normalise(residual, branch, branch_norm, scale, self._norm)
        self._watch(len(self.layers) - 1, residual, scored)
        logits = self.outputs.logits[: len(scored)].copy_(self._head(normed[scored]))
        summarise(logits, scored, self.summaries)
        return self.summaries

    def _attend(
        self,
        number: int,
        normed: Tensor,
        inputs: Inputs[Tensor],
        tables: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        layer, heads, norms = self.layers[number], self.heads, self.layers[number].norms
        head_norms = (norms["query_norm"], norms["key_norm"]) if "key_norm" in norms else None
        projected, watched = layer.attention_inputs(normed), self.outputs.queries[number]
        queries = rotate_and_write(
            projected, inputs, number, heads, head_norms, tables, self._device, watched
        )
        attend(queries, inputs, number, heads, layer.scaling, layer.window, self._device, out)

    def _feed_forward(self, layer: Layer, normed: Tensor) -> Tensor:
        first, *up = layer.mlp_inputs(normed)
        return layer.mlp_output(activate(first, up[0] if up else None, self._is_gelu))[0]

    def _watch(self, number: int, residual: Tensor, scored: Tensor) -> None:
        if number in self.band:
            self.outputs.hidden[self.band.index(number), : len(scored)].copy_(residual[scored])

    def _turns(self, positions: Tensor) -> dict[str | None, tuple[Tensor, Tensor]]:
        """Return each rotary table's cos and sin, as `[rows, pairs]`."""
        turns: dict[str | None, tuple[Tensor, Tensor]] = {}
        for name, (frequencies, scale) in self._tables.items():
            angles = positions[:, None] * frequencies
            cos, sin = angles.cos(), angles.sin()
            turns[name] = (cos, sin) if scale == 1 else (cos * scale, sin * scale)
        return turns

    def _as_norm(self, norm: Any, scale: float = 1) -> Norm:
        bias = getattr(norm, "bias", None)
        return Norm(
            (norm.weight.detach().float() + self._family.norm_offset) * scale,
            None if bias is None else bias.detach().float().clone(),
            float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon),
        )

    def _as_layer(self, layer: Any, config: Any, borrowed: Container[int]) -> Layer:
        linears, attention = linears_of(layer, config), layer.self_attn

        def projections(*names: str) -> Projections:
            found = (linears[name] for name in names if name in linears)
            return Projections([(it, at.stop - at.start) for it, at in found], borrowed)

        table = "" if "" in self._tables else f"{attention.layer_type}_"
        return Layer(
            projections("query", "key", "value"),
            projections("output"),
            projections("gate", "up"),
            projections("down"),
            {
                name: self._as_norm(layer.get_submodule(at))
                for name, at in self._family.norms.items()
            },
            float(attention.scaling),
            window_of(attention, config),
            table if getattr(attention, "use_rope", True) else None,
        )


def _rotary_tables(rotary: Any, device: torch.device) -> dict[str, tuple[Tensor, float]]:
    """Return each table's frequencies and scale, under the prefix of their names in the module."""
    tables, start = {}, torch.zeros(1, 1, dtype=torch.int64, device=device)
    for kind in getattr(rotary, "layer_types", None) or [""]:
        # LongRoPE and dynamic NTK keep the frequencies of their last text, so show a short one.
        rotary(start.float(), start, *filter(None, [kind]))
        prefix = kind and f"{kind}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq").to(device, torch.float32, copy=True)
        tables[prefix] = frequencies, float(getattr(rotary, f"{prefix}attention_scaling"))
    return tables
