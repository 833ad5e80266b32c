"""What a stored token's place in a prompt says about how its KV differs there."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from prefetch_rag.reuse.calibration.drift import place_features
from prefetch_rag.reuse.repair.policy import token_rarity

if TYPE_CHECKING:
    from prefetch_rag.reuse.matching.spans import StoredRun

# Lengths of the phrases, ending at a token, that are looked for in front of its chunk.
ECHO_TOKENS = (1, 2, 3, 6)
# Of an echo that the chunk has already made itself.
FAINT = 0.3
PLACE_FEATURES = 15
FEATURES = PLACE_FEATURES + len(ECHO_TOKENS) + 5
# Training saw no chunk much further into a prompt.
MAX_DEPTH_TOKENS = 1500


class StoredTokens(NamedTuple):
    """A prompt's stored tokens, in their order."""

    positions: Tensor
    ids: Tensor
    chunks: Tensor
    features: Tensor

    def to(self, device: torch.device) -> "StoredTokens":
        return StoredTokens(*(each.to(device) for each in self))


def describe_tokens(
    ids: list[int], runs: Sequence["StoredRun"], question_first: bool
) -> StoredTokens:
    """A chunk that was read alone could not know which of its words had come up before."""
    starts = {at: run.position - run.row for run in runs for at in run.positions}
    first: dict[tuple[int, ...], int] = {}
    last: dict[tuple[int, ...], int] = {}
    rows, lately, before = [], 0.0, 0.0
    for at in range(max(starts) + 1):
        start, echoes = starts.get(at, 0), []
        for size in ECHO_TOKENS:
            phrase = tuple(ids[max(0, at + 1 - size) : at + 1])
            is_echo = first.setdefault(phrase, at) < start
            echoes.append(is_echo * (FAINT if last.get(phrase, -1) >= start else 1.0))
            last[phrase] = at
        if at in starts:
            rare, depth = (
                token_rarity(ids[at]),
                math.log1p(min(max(start, 0), MAX_DEPTH_TOKENS) / 200),
            )
            rows.append([*echoes, echoes[0] * rare, lately, before, depth, rare])
        lately, before = lately + (echoes[1] - lately) / 4, echoes[1]
    places = [
        place_features(range(run.row, run.row + run.length), run.order, question_first)
        for run in runs
    ]
    return StoredTokens(
        torch.tensor(list(starts)),
        torch.tensor([ids[at] for at in starts]),
        torch.tensor([run.order for run in runs for _ in run.positions]),
        torch.cat([torch.cat(places), torch.tensor(rows)], dim=1),
    )
