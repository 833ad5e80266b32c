"""A repair policy chooses which stored tokens to compute again before the first token."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.text.prompt import PromptEncoder

FULL_SHARE_TOKENS = 800
# Tokenizers number their tokens from common to rare.
COMMON_ID, RARE_ID = 300, 3000


class Candidates(NamedTuple):
    encoder: PromptEncoder
    ids: list[int]
    stored: Sequence[range]
    """These positions hold stored KV."""
    question: str

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.stored])


# A policy scores each of the candidates' `positions`. The highest are repaired.
RepairPolicy = Callable[[Candidates], NDArray[np.float64]]


def choose_repairs(policy: RepairPolicy, candidates: Candidates, share: float) -> list[int]:
    """Return the share of the stored positions that the policy scores highest, in rising order."""
    scores = policy(candidates)
    if not (count := _budget(share, len(scores))):
        return []
    lowest = np.partition(scores, -count)[-count]
    is_chosen = scores > lowest
    is_chosen[np.flatnonzero(scores == lowest)[: count - is_chosen.sum()]] = True
    chosen: list[int] = candidates.positions[is_chosen].tolist()
    return chosen


def _budget(share: float, stored: int) -> int:
    """Return how many of the stored tokens to repair.

    More chunks hardly spread an answer's attention wider, so this grows with about the root of
    their length. A share of 1 is still every token.
    """
    thinning: float = (FULL_SHARE_TOKENS / max(stored, FULL_SHARE_TOKENS)) ** ((1 - share) / 2)
    return math.ceil(share * thinning * stored)


def token_rarity(ids: NDArray[np.int64]) -> NDArray[np.float64]:
    rarity: NDArray[np.float64] = np.log(np.clip(ids, COMMON_ID, RARE_ID) / COMMON_ID)
    return rarity / math.log(RARE_ID / COMMON_ID)
