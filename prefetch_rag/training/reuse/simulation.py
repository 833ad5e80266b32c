"""An example's KV as answering would leave it, and what each part of its error costs.

A repaired row is almost the true one, so the correction's training copies that and computes none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.engine.components import REPAIR_POLICIES
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.corrections.features import StoredTokens, describe_tokens
from prefetch_rag.reuse.corrections.network import CorrectionNetwork, observed_among
from prefetch_rag.reuse.repair.decode_time import FULL_ENTROPY
from prefetch_rag.reuse.repair.policy import Candidates, choose_repairs
from prefetch_rag.training.reuse.examples import Example
from prefetch_rag.training.reuse.student import Student


class Simulation:
    def __init__(self, example: Example, encoder: PromptEncoder, share: float) -> None:
        self.example = example
        device, stored = example.true.device, [run.positions for run in example.runs]
        self.tokens = describe_tokens(example.ids, example.runs, example.question_first).to(device)
        candidates = Candidates(encoder, example.ids, stored, " ".join(example.questions))
        repairs = choose_repairs(REPAIR_POLICIES[0], candidates, share)
        positions = self.tokens.positions
        self.is_repaired = torch.isin(positions, positions.new_tensor(repairs))

    def computed(self) -> list[int]:
        """The rows that are computed over stored KV: repairs, and the text between chunks."""
        positions = self.tokens.positions
        stale = set(positions[~self.is_repaired].tolist())
        return [at for at in range(int(positions[0]), len(self.example.ids)) if at not in stale]

    def planes(self, kv: Tensor, correction: CorrectionNetwork) -> Tensor:
        return kv[tuple(correction.planes.T)][:, self.tokens.positions].float()

    def kv(
        self, correction: CorrectionNetwork | None, stored: Tensor | None = None
    ) -> list[Tensor]:
        """Each layer's. One without a corrected plane needs no gradient."""
        example, positions = self.example, self.tokens.positions
        example = example if stored is None else example._replace(stored=stored)
        kv, repaired = example.stored.to(torch.float32, copy=True), positions[self.is_repaired]
        kv[..., repaired, :] = example.true[..., repaired, :].float()
        layers = list(kv)
        if correction is None:
            return layers
        planes = correction.predict(self.planes(example.stored, correction), self.tokens)
        if len(observed := observed_among(self.is_repaired)):
            true = self.planes(example.true, correction)[:, observed]
            planes = correction.propagate(planes, self.tokens, observed, true)
        stale, planes = positions[~self.is_repaired], planes[:, ~self.is_repaired]
        for layer in correction.planes[:, 0].unique().tolist():
            own = correction.planes[:, 0] == layer
            _, parts, heads = correction.planes[own].T
            places = (parts[:, None], heads[:, None], stale)
            layers[layer] = layers[layer].index_put(places, planes[own])
        return layers


class Attribution(NamedTuple):
    """To first order, the divergence that the errors of an example's stale tokens cause."""

    by_plane: Tensor
    """`[layers, 2, heads]`"""
    by_token: Tensor
    tokens: StoredTokens
    attention: Tensor
    """`[layers, heads, tokens]`: its square times the entropy, summed over the answers."""


def attribute_divergence(
    student: Student, simulation: Simulation, kv: list[Tensor], first_layer: int
) -> Attribution:
    """Layers before `first_layer` get none."""
    example, attention = simulation.example, list[Tensor]()
    kv = [each.detach().requires_grad_(layer >= first_layer) for layer, each in enumerate(kv)]
    student.divergence(example, kv, attention).sum().backward()
    is_stale = ~simulation.is_repaired
    tokens = StoredTokens(*(each[is_stale] for each in simulation.tokens))
    # The divergence is about quadratic in the error, so its gradient counts it twice.
    costs = [
        ((each.detach() - true) * (0 if each.grad is None else each.grad)).sum(-1) / 2
        for each, true in zip(kv, example.true, strict=True)
    ]
    cost = torch.stack(costs)[..., tokens.positions]
    top = example.top_log_probabilities
    entropy = -(top.exp() * top).sum(-1).clamp_min(-FULL_ENTROPY)
    squares = torch.stack([entropy @ each[..., tokens.positions] ** 2 for each in attention])
    return Attribution(cost.abs().sum(-1), cost.sum((0, 1, 2)).abs(), tokens, squares)
