"""What is fitted without the model: where the correction starts, and what to repair."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from prefetch_rag.reuse.calibration.folder import RepairModel
from prefetch_rag.reuse.corrections.features import FEATURES
from prefetch_rag.reuse.corrections.network import CorrectionNetwork
from prefetch_rag.training.reuse.simulation import Attribution, Simulation

PLANE_SHARE = 1 / 6
FIRST_AMPLITUDE = 0.4
COVARIANCE_EPOCHS = 8
# Decode-time repair reads the attention of this share of the layers.
LAYER_SHARE = 1 / 4
REPAIR_STEPS = 150
HEAD_PRIOR = 0.002


def new_correction(
    attributions: Sequence[Attribution], simulations: Iterable[Simulation]
) -> CorrectionNetwork:
    """For the planes that are most to blame. It shifts and scales nothing yet, and propagates as
    suits the errors themselves, which takes no pass through the model."""
    cost = torch.stack(
        [it.by_plane / it.by_plane.sum().clamp_min(1e-9) for it in attributions]
    ).sum(0)
    chosen = cost.flatten().topk(max(1, round(PLANE_SHARE * cost.numel()))).indices.sort().values
    planes = torch.stack(torch.unravel_index(chosen, cost.shape), dim=1)
    correction, samples = None, []
    for simulation in simulations:
        example = simulation.example
        correction = correction or CorrectionNetwork(len(planes), example.true.shape[-1]).to(
            cost.device
        )
        correction.planes = planes[planes[:, 1].argsort(stable=True)]
        stored, true = (simulation.planes(kv, correction) for kv in (example.stored, example.true))
        samples.append((stored, true - stored, simulation.tokens, simulation.is_repaired))
    assert correction
    stored = torch.cat([each[0] for each in samples], dim=1)
    errors = torch.cat([each[1] for each in samples], dim=1)
    correction.mean = stored.mean(1, keepdim=True)
    correction.deviation = stored.std(1, keepdim=True).clamp_min(1e-6)
    correction.typical_error = errors.std(1, keepdim=True)

    correction.amplitudes[-1].get_parameter("bias").data.fill_(FIRST_AMPLITUDE)
    optimiser = torch.optim.Adam(correction.amplitudes.parameters(), 1e-2)
    for stored, errors, tokens, is_repaired in samples * COVARIANCE_EPOCHS:
        observed, errors = is_repaired.nonzero()[:, 0], errors / correction.deviation
        left = errors - correction.regression(stored, tokens, observed) @ errors[:, observed]
        before, after = (it[:, ~is_repaired].square().mean((0, 2)) for it in (errors, left))
        # Relative, or the few largest errors would decide it.
        (after / (before + before.mean() + 1e-12)).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return correction


def fit_repair_model(attributions: Sequence[Attribution]) -> RepairModel:
    """A Poisson regression of each token's blame, then another on the layers that it relies on."""
    attention = torch.cat([it.attention for it in attributions], dim=2).cpu()
    features = torch.cat([it.tokens.features for it in attributions]).cpu()
    cost = torch.cat([it.by_token for it in attributions]).cpu()
    weights, _ = _regress(attention, features, cost)
    reliance = (weights * attention.sum(2)).sum(1)
    layers = reliance.topk(max(1, round(LAYER_SHARE * len(reliance)))).indices
    head_weights = torch.zeros_like(weights)
    head_weights[layers], error_weights = _regress(attention[layers], features, cost)
    return RepairModel(head_weights, error_weights)


def _regress(attention: Tensor, features: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
    total = cost.sum().clamp_min(1e-12)
    unit = total / attention.sum().clamp_min(1e-12)
    heads = torch.zeros(attention.shape[:2], requires_grad=True)
    errors = torch.zeros(FEATURES, requires_grad=True)
    # Much of the blame lies on tokens that get next to no attention each. It must not be fitted.
    floor = (cost.mean() / 4).clamp_min(1e-12).log().requires_grad_()
    optimiser = torch.optim.Adam([heads, errors, floor], 0.08)
    for _ in range(REPAIR_STEPS):
        seen = (unit * heads.exp()).flatten() @ attention.flatten(0, 1)
        predicted = (seen + floor.exp()) * (features @ errors).exp()
        loss = (predicted - cost * predicted.log()).sum() / total
        (loss + HEAD_PRIOR * (heads.var(correction=0) + errors.square().sum())).backward()
        optimiser.step()
        optimiser.zero_grad()
    return unit * heads.detach().exp(), errors.detach()
