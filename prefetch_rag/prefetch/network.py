"""The predictor and the monitor are one small transformer, with a head for each."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from prefetch_rag.prefetch.forecast import MAX_WAIT_TOKENS
from prefetch_rag.prefetch.signals import OUTER_WIDTH

WINDOW_TOKENS = 16
WIDTH = 64
# There are thousands of inner signals but only hundreds of needs, so most signals are hidden from
# each training step.
INNER_DROPOUT = 0.5
MAX_DEVIATIONS = 5


class Scores(NamedTuple):
    """These are logits. `need` has one for each threshold, and `wait` for each count of tokens."""

    need: Tensor
    wait: Tensor
    sufficiency: Tensor
    clarity: Tensor


class Network(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, signal_width: int, levels: int, outer_width: int = OUTER_WIDTH) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(signal_width))
        self.register_buffer("deviation", torch.ones(signal_width))
        self.outer = nn.Linear(outer_width, WIDTH)
        self.inner = nn.Linear(signal_width - outer_width, WIDTH, bias=False)
        self.places = nn.Parameter(0.1 * torch.randn(WINDOW_TOKENS, WIDTH))
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), False)
        self._sizes = [levels, MAX_WAIT_TOKENS + 1, 1, 1]
        self.heads = nn.Linear(WIDTH, sum(self._sizes))

    def embed(self, signals: Tensor) -> Tensor:
        scaled = ((signals - self.mean) / self.deviation).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        outer, inner = scaled.split([self.outer.in_features, self.inner.in_features], -1)
        inner = nn.functional.dropout(inner, INNER_DROPOUT, self.training)
        embedded: Tensor = self.outer(outer) + self.inner(inner)
        return embedded

    def windows(self, signals: Tensor) -> Tensor:
        """Return, for each token of one answer, the window that ends with it."""
        padded = nn.functional.pad(self.embed(signals), (0, 0, WINDOW_TOKENS - 1, 0))
        return padded.unfold(0, WINDOW_TOKENS, 1).mT

    def forward(self, windows: Tensor) -> Scores:
        latest = self.encoder(windows + self.places)[:, -1]
        need, wait, sufficiency, clarity = self.heads(latest).split(self._sizes, -1)
        return Scores(need, wait, sufficiency[:, 0], clarity[:, 0])
