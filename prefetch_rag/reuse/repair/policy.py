"""The interface of a repair policy: which stored tokens to compute again before the first token."""

import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from prefetch_rag.model.text.prompt import PromptEncoder

FULL_SHARE_TOKENS = 800
# Tokenizers number their tokens from common to rare.
COMMON_ID, RARE_ID = 300, 3000


class Candidates(NamedTuple):
    encoder: PromptEncoder
    ids: list[int]
    stored: Sequence[range]
    """The positions that hold stored KV."""
    question: str


# Scores every stored position. The highest are repaired.
RepairPolicy = Callable[[Candidates], Mapping[int, float]]


def choose_repairs(policy: RepairPolicy, candidates: Candidates, share: float) -> list[int]:
    """Return the share of the stored positions that the policy scores highest."""
    scores = policy(candidates)
    return heapq.nlargest(_budget(share, len(scores)), scores, key=scores.__getitem__)


def _budget(share: float, stored: int) -> int:
    """More chunks hardly spread an answer's attention wider, so this grows with about the root
    of their length. A share of 1 is still every token."""
    thinning: float = (FULL_SHARE_TOKENS / max(stored, FULL_SHARE_TOKENS)) ** ((1 - share) / 2)
    return math.ceil(share * thinning * stored)


def token_rarity(id: int) -> float:
    return min(1.0, math.log(max(id / COMMON_ID, 1), RARE_ID / COMMON_ID))
