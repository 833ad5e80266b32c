"""The learned correction of stored KV. Training and answering run this same code.

A plane is one layer's keys or values of one head. A few planes, those of the heads that copy from
the context, cause most of the divergence, and only they are corrected.
"""

import torch
from torch import Tensor, nn

from prefetch_rag.reuse.corrections.features import FEATURES, PLACE_FEATURES, StoredTokens

# Of the features, those that the covariance sees: a few of the place's, and all the others.
COVARIANCE_FEATURES = [1, 2, 4, 5, 10, *range(PLACE_FEATURES, FEATURES)]
COVARIANCE_TERMS = 12
NEAR_TOKENS, FAR_TOKENS = 3, 25
MIN_NOISE = 0.05
# The cost of propagating grows with this, and the gain hardly does.
MAX_OBSERVED = 256
# These let one learning rate suit all parameters.
SCALE_UNIT, GAIN_UNIT = 0.3, 3.0


class CorrectionNetwork(nn.Module):
    """Takes KV as fp32 `[planes, stored tokens, width]`, with the keys before rotation."""

    planes: Tensor
    """Rows of `[layer, is value, head]`, keys first."""
    mean: Tensor
    deviation: Tensor
    typical_error: Tensor

    def __init__(self, planes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("planes", torch.zeros(planes, 3, dtype=torch.int64))
        for name in ("mean", "deviation", "typical_error"):
            self.register_buffer(name, torch.ones(planes, 1, width))
        self.shift = nn.Parameter(torch.zeros(planes, FEATURES, width))
        self.scale = nn.Parameter(torch.zeros(planes, FEATURES, width))
        self.common_scale = nn.Parameter(torch.zeros(planes, FEATURES, 1))
        self.gain = nn.Parameter(torch.zeros(planes, 1, 1))
        self.amplitudes = nn.Sequential(
            nn.Linear(len(COVARIANCE_FEATURES), 32), nn.GELU(), nn.Linear(32, COVARIANCE_TERMS + 1)
        )

    def predict(self, stored: Tensor, tokens: StoredTokens) -> Tensor:
        """Each token's features shift and scale each channel."""
        shift = tokens.features @ (self.shift * self.typical_error)
        scale = tokens.features @ ((self.scale + self.common_scale) * SCALE_UNIT)
        return torch.addcmul(stored + shift, scale, stored - self.mean)

    def propagate(
        self, predicted: Tensor, tokens: StoredTokens, observed: Tensor, true: Tensor
    ) -> Tensor:
        """Repair has shown the `true` KV of some tokens. Errors are alike among neighbours and
        among similar tokens, so a Gaussian process carries what it found to all the others."""
        weights = self.regression(predicted.detach(), tokens, observed)
        errors = (true - predicted[:, observed]) * (1 + GAIN_UNIT * self.gain)
        return predicted + weights @ errors

    def regression(self, kv: Tensor, tokens: StoredTokens, observed: Tensor) -> Tensor:
        """`[tokens, observed]`: how much of each observed error a token shares."""
        content = ((kv - self.mean) / self.deviation).transpose(0, 1).flatten(1)
        lengths = content.norm(dim=1).clamp_min(1e-6)
        alike = content @ content[observed].T / (lengths[:, None] * lengths[observed])
        distance = (tokens.positions[:, None] - tokens.positions[observed]).abs()
        same_chunk = (tokens.chunks[:, None] == tokens.chunks[observed]).float()
        same_token = (tokens.ids[:, None] == tokens.ids[observed]).float()
        near, far = (same_chunk * (-distance / reach).exp() for reach in (NEAR_TOKENS, FAR_TOKENS))
        terms = (
            *(1, 1, same_chunk, same_chunk, near, far, far),
            *(alike, alike**2, same_chunk * alike, same_chunk * alike**2, same_token),
        )
        *amplitudes, noise = self.amplitudes(tokens.features[:, COVARIANCE_FEATURES]).unbind(1)
        pairs = zip(terms, amplitudes, strict=True)
        covariance = torch.stack([term * it[:, None] * it[observed] for term, it in pairs]).sum(0)
        among = covariance[observed] + torch.diag(noise[observed] ** 2 + MIN_NOISE)
        # Not every accelerator has a solver.
        weights: Tensor = torch.linalg.solve(among.cpu(), covariance.T.cpu()).T.to(kv.device)
        return weights


def observed_among(repaired: Tensor) -> Tensor:
    """The indices of a mask's tokens, thinned out evenly if there are too many."""
    indices = repaired.nonzero()[:, 0]
    return indices[:: max(1, -(-len(indices) // MAX_OBSERVED))]
