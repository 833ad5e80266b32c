"""This module moves keys between rotary positions, and finds the lengths at which those change."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Rotation:
    """This turns keys as a model does. `frequencies` is `[layers, pairs]`, or 0 where none turn."""

    frequencies: Tensor
    interleaved: bool

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return cos and sin as `[layers, 1, positions, pairs]`. Negative positions undo a turn."""
        layers, distinct = len(self.frequencies), self._distinct
        angles = positions.to(distinct)[:, None] * distinct[:, None, None, :]
        return angles.cos().expand(layers, -1, -1, -1), angles.sin().expand(layers, -1, -1, -1)

    @cached_property
    def _distinct(self) -> Tensor:
        """Return the frequencies, as one row if all layers agree.

        Comparing waits for the device.
        """
        is_shared = bool((self.frequencies == self.frequencies[0]).all())
        return self.frequencies[:1] if is_shared else self.frequencies

    def rotate_(self, keys: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate fp32 keys in place.

        This does not scale them, so YaRN's scale applies only once.
        """
        pairs = cos.shape[-1]
        if self.interleaved:
            first, second = keys[..., 0 : 2 * pairs : 2], keys[..., 1 : 2 * pairs : 2]
        else:
            first, second = keys[..., :pairs], keys[..., pairs : 2 * pairs]
        carried = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(carried)

    def unrotated(self, kv: Tensor, start: int) -> Tensor:
        """Return an fp32 copy of working KV that begins at `start`, with its keys turned back."""
        kv = kv.to(torch.float32, copy=True)
        self.rotate_(kv[:, 0], *self.tables(-torch.arange(start, start + kv.shape[3])))
        return kv


def frequency_tables(model: Any) -> list[Tensor]:
    return [
        buffer.float()
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and not name.endswith("original_inv_freq")
    ]


def _rope_settings(config: Any, rope_type: str) -> list[dict[str, Any]]:
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    return [each for each in by_layer_type or [settings] if each.get("rope_type") == rope_type]


def _trained_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or UNLIMITED


def context_window(config: Any) -> int:
    trained = _trained_length(config)
    stretched = [trained * each["factor"] for each in _rope_settings(config, "dynamic")]
    for each in _rope_settings(config, "yarn"):
        original = each.get("original_max_position_embeddings") or trained
        stretched.append(original * (each.get("factor") or 1))
    return int(max([trained, *stretched]))


def longrope_switch(config: Any) -> int:
    lengths = [s["original_max_position_embeddings"] for s in _rope_settings(config, "longrope")]
    return int(min(lengths, default=UNLIMITED))


def fixed_rope_length(config: Any) -> int:
    """Return the length up to which a position's rotation does not depend on the text's length."""
    return _trained_length(config) if _rope_settings(config, "dynamic") else longrope_switch(config)


def reset_dynamic_rope(modules: Any) -> None:
    """Reset dynamic NTK, which would keep the longest length that it saw for the next request."""
    for module in modules.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.inv_freq = module.original_inv_freq.clone()
            module.max_seq_len_cached = module.original_max_seq_len
