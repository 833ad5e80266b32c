"""The student reads an example's questions and answers over given KV, with gradients."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from prefetch_rag.model.attention import key_weights
from prefetch_rag.model.copying import copy_modules
from prefetch_rag.model.kv_layout import own_part
from prefetch_rag.model.positions import Rotation
from prefetch_rag.training.reuse.examples import Example

_ATTENTION = "prefetch_rag_student"
_NO_TAIL = -1


@dataclass
class _Pass:
    """One pass reads all of an example's tails. Each tail sees the context and itself.

    Rows that belong to no tail are rows of the context, and take the place of its KV.
    """

    kv: list[Tensor]
    rotation: Rotation
    positions: Tensor
    tails: Tensor
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def context(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = self.kv[layer]
        own = Rotation(self.rotation.frequencies[layer : layer + 1], self.rotation.interleaved)
        own.rotate_(keys := keys[None].clone(), *own.tables(torch.arange(values.shape[1])))
        return keys[0], values

    def mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            before = torch.arange(self.kv[0].shape[2], device=self.positions.device)
            distance = self.positions[:, None] - torch.cat([before, self.positions])
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            is_context = self.tails == _NO_TAIL
            hidden[:, len(before) :] |= (self.tails[:, None] != self.tails) & ~is_context
            hidden[:, self.positions[is_context]] = True
            self._masks[window] = torch.where(hidden, -torch.inf, 0)
        return self._masks[window]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    reading: _Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    _batch, heads, rows, width = query.shape
    pairs = zip(reading.context(module.layer_idx), (key, value), strict=True)
    keys, values = (
        torch.cat([own_part(context, *own.shape[1::2]), own[0].float()], dim=1)
        for context, own in pairs
    )
    mask = reading.mask(sliding_window).repeat(heads // len(keys), 1)
    stacked = query.float().reshape(len(keys), -1, width)
    weights = key_weights(stacked, keys, mask, scaling or width**-0.5, softcap, s_aux)
    return (weights @ values).view(1, heads, rows, -1).transpose(1, 2).to(query.dtype), None


class Student:
    def __init__(self, model: Any, device: torch.device, rotation: Rotation) -> None:
        """Copy the model's modules for reading with gradients. The model is ours, and is frozen."""
        dtype = torch.float32 if device.type == "cpu" else model.dtype
        self._model = copy_modules(model.requires_grad_(False), device, dtype)
        self._rotation = rotation
        AttentionInterface.register(_ATTENTION, _attend)
        self._model.config._attn_implementation = _ATTENTION

    def log_probabilities(self, example: Example, kv: list[Tensor]) -> Tensor:
        """Score the teacher's likeliest tokens, and the rest as one, over each layer's fp32 KV.

        The context's rows that are not stale are computed over the others, as repair does.
        """
        computed = example.stored.computed(len(example.ids))
        ids, positions = [example.ids[at] for at in computed], list(computed)
        tails = [_NO_TAIL] * len(computed)
        scored: list[int] = []
        for number, (prompt, answer) in enumerate(example.tails):
            own = prompt + answer[:-1]
            scored += range(len(ids) + len(prompt) - 1, len(ids) + len(own))
            positions += range(len(example.ids), len(example.ids) + len(own))
            ids, tails = ids + own, tails + [number] * len(own)
        top_ids = example.top_ids.clone()  # autograd refuses what was made in inference mode
        tensor = top_ids.new_tensor
        logits = self._model(
            input_ids=tensor([ids]),
            position_ids=tensor([positions]),
            use_cache=False,
            logits_to_keep=tensor(scored),
            reading=_Pass(kv, self._rotation, tensor(positions), tensor(tails)),
        ).logits[0]
        # Some models score every row.
        logits = logits if len(logits) == len(scored) else logits[scored]
        return _with_the_rest(logits.float().log_softmax(-1).gather(1, top_ids))


def _with_the_rest(top: Tensor) -> Tensor:
    rest = (1 - top.exp().sum(-1, keepdim=True)).clamp_min(1e-5)
    return torch.cat([top, rest.log()], dim=-1).log_softmax(-1)
