"""The quick fit predicts how a chunk's KV in a real prompt differs from its stored KV.

For each layer or head, `true - stored ≈ stored @ own + place_features @ place`. The first term is
folded in when an entry is built; the second is added when a prompt is assembled.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from prefetch_rag.store.tensor_file import TensorFile, checksum

# Wider KV than this is fitted head by head. A full matrix fits it no better from so few samples,
# and takes several times the memory.
MAX_FULL_WIDTH = 640
# Chunks further on in a prompt are corrected as the chunk with this number is.
MAX_ORDER = 6


def place_features(offsets: range, order: int, question_first: bool) -> Tensor:
    """Return `[tokens, features]` for the tokens at `offsets` in chunk number `order`."""
    in_chunk, in_prompt = offset_features(offsets), _order_features(order, question_first)
    return (in_chunk[:, :, None] * in_prompt).flatten(1)


def offset_features(offsets: range) -> Tensor:
    offset = torch.arange(offsets.start, offsets.stop, dtype=torch.float32)
    return torch.stack([torch.ones_like(offset), (-offset / 3).exp(), (-offset / 30).exp()], 1)


def _order_features(order: int, question_first: bool) -> Tensor:
    features = [1, order == 0, order == 1, math.log1p(min(order, MAX_ORDER)), question_first]
    return torch.tensor(features, dtype=torch.float32)


def head_groups(heads: int, width: int) -> int:
    return 1 if 2 * heads * width <= MAX_FULL_WIDTH else heads


def as_rows(kv: Tensor, groups: int) -> Tensor:
    """Turn `[layers, 2, heads, tokens, width]` into `[layers, groups, tokens, values]`."""
    return torch.unflatten(kv, 2, (groups, -1)).permute(0, 2, 4, 1, 3, 5).flatten(3)


def as_kv(rows: Tensor, width: int) -> Tensor:
    split = torch.unflatten(rows, 3, (2, -1, width))
    return split.permute(0, 3, 1, 4, 2, 5).flatten(2, 3).contiguous()


@dataclass(frozen=True)
class QuickFit:
    """This holds the weights of the fit, or the reason that the model has none."""

    content: TensorFile

    @cached_property
    def name(self) -> str:
        return checksum(self.content)

    @property
    def absent_reason(self) -> str | None:
        return self.content.metadata.get("absent")

    @property
    def noise(self) -> float | None:
        """Return the model's error that remains after the fit, if a rehearsal measured it."""
        return float(self.content.metadata["noise"]) if "noise" in self.content.metadata else None

    def with_noise(self, noise: float | None) -> "QuickFit":
        measured = {} if noise is None else {"noise": f"{noise:.3g}"}
        return QuickFit(TensorFile(self.content.tensors, self.content.metadata | measured))

    def fold(self, kv: Tensor) -> Tensor:
        if self.absent_reason:
            return kv
        weights = self.content.tensors["own"]
        rows = as_rows(kv, weights.shape[1]).clone(memory_format=torch.contiguous_format)
        # This takes a layer at a time, so that the weights in fp32 stay in the CPU's cache.
        for layer, own in zip(rows, weights, strict=True):
            layer += layer @ own.to(kv)
        return as_kv(rows, kv.shape[-1])

    def shifts(self, order: int, question_first: bool) -> Tensor | None:
        """Return what a chunk's place adds, as `[layers, 2, heads, offset features, width]`."""
        if self.absent_reason:
            return None
        if (key := (min(order, MAX_ORDER), question_first)) not in self._shifts:
            features = _order_features(*key)
            place = torch.unflatten(self.content.tensors["place"].float(), 3, (-1, len(features)))
            self._shifts[key] = (place * features[:, None]).sum(4)
        return self._shifts[key]

    @cached_property
    def _shifts(self) -> dict[tuple[int, bool], Tensor]:
        return {}
