"""The quick fit's weights come from a ridge regression, which runs on the model's device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.reuse.calibration.quick_fit import QuickFit, as_kv, as_rows, head_groups
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import TensorFile

# Each stored value is penalised by so many times its own sum of squares. Real prompts differ from
# the few samples, so a weaker penalty does worse on them than no fit at all.
RIDGE = 3.0
# The features of a token's place are penalised as if by so many samples with no error.
PLACE_RIDGE = 30.0
TOO_SHORT = "the model's window is too short for the calibration prompts"


@dataclass
class Moments:
    """From these sums, the regression is solved without its samples."""

    xx: Any = 0
    xy: Any = 0
    centre: Any = 0
    """The stored values are summed as differences from this, so fp32 can hold their variance."""
    count: int = 0

    def add(self, stored: Tensor, true: Tensor, features: Tensor) -> None:
        _, _, heads, _, width = stored.shape
        groups = head_groups(heads, width)
        rows, errors = as_rows(stored, groups), as_rows(true - stored, groups)
        layers, _, tokens, values = rows.shape
        features = features.to(rows).expand(groups, -1, -1)
        if not self.count:
            inputs = features.shape[-1] + values
            self.xx = rows.new_zeros(layers, groups, inputs, inputs)
            self.xy = rows.new_zeros(layers, groups, inputs, values)
            self.centre = rows.mean(2, keepdim=True)
        # The first layer's KV depends on the token alone, so its place adds no error.
        for layer in range(1, layers):
            given = torch.cat([features, rows[layer] - self.centre[layer]], dim=-1)
            self.xx[layer].baddbmm_(given.mT, given)
            self.xy[layer].baddbmm_(given.mT, errors[layer])
        self.count += tokens


def solve(moments: Moments, width: int) -> Steps[QuickFit]:
    """Return the quick fit for KV whose heads have this `width`."""
    if not moments.count:
        return QuickFit(TensorFile({}, {"absent": TOO_SHORT}))
    layers, groups, inputs, values = moments.xy.shape
    own = moments.xy.new_zeros(layers, groups, values, values, dtype=torch.float16)
    place = moments.xy.new_zeros(layers, groups, inputs - values, values)
    for layer in range(1, layers):
        weights = _weights(moments.xx[layer], moments.xy[layer], moments.count)
        place[layer], own[layer] = weights[:, :-values], weights[:, -values:]
        # Input 0 is the constant. It takes the centre, so the fit applies to the values as stored.
        place[layer, :, :1] -= moments.centre[layer] @ own[layer].float()
        yield None
    return QuickFit(TensorFile({"own": own.cpu(), "place": as_kv(place, width).cpu()}, {}))


def _weights(xx: Tensor, xy: Tensor, count: int) -> Tensor:
    squares = xx.diagonal(dim1=-2, dim2=-1) - xx[:, 0] ** 2 / count
    penalty = RIDGE * squares.clamp_min(0) + 1e-6 * count
    penalty[:, : -xy.shape[-1]] = PLACE_RIDGE
    # With ones on its diagonal, the system is well enough conditioned for fp32.
    system = xx + torch.diag_embed(penalty)
    scales = system.diagonal(dim1=-2, dim2=-1).rsqrt()[..., None]
    solution: Tensor = torch.linalg.solve(system * scales * scales.mT, xy * scales)
    return solution * scales
