"""The error budget sets each prompt's repair share, and says when stored KV is not worth using.

The KL from a full prefill grows with the model's noise, which the quick fit measures, and with what
the chunks have in common. It falls with the square of the share that is left stale. The weights
were fitted on SmolLM2-360M.
"""

import math
from collections.abc import Sequence

import numpy as np

from prefetch_rag.reuse.repair.policy import token_rarity
from prefetch_rag.reuse.repair.words import first_places

# The budget is a KL, in nats a token.
BUDGET = 0.0045
APART, IN_COMMON = 0.015, 0.18
# Chunks that stand behind the question should have read it, so their error is so much larger.
QUESTION_FIRST = 1.6
# A quick fit that has no measure of its noise is taken to be a rather noisy one.
USUAL_NOISE = 0.4
# The law was not measured below this share, where the openings of chunks would stay stale.
MIN_SHARE = 0.15
# Loading and decode-time repair usually cost as much as this share of the stored tokens.
LATER_SHARE = 0.15
# Reuse must save so many rows, and such a share of those that a full prefill would compute.
MIN_SAVED_ROWS, MIN_SAVED_SHARE = 48, 0.15


def commonality(ids: list[int], stored: Sequence[range], first: int) -> float:
    """Return the share of the runs' rare tokens that stand between `first` and their own run.

    A chunk that was read alone took each of them for new. Unrelated passages score about 0.05,
    and neighbours from one document about 0.25.
    """
    tokens = np.array(ids[first:])
    rarity, first_seen = token_rarity(tokens), first + first_places(tokens)
    common = total = 0.0
    for run in stored:
        own = slice(run.start - first, run.stop - first)
        common += float(rarity[own] @ (first_seen[own] < run.start))
        total += float(rarity[own].sum())
    return common / total if total else 0.0


def share_within_budget(noise: float | None, in_common: float, question_first: bool) -> float:
    unrepaired = USUAL_NOISE if noise is None else noise
    unrepaired *= APART + IN_COMMON * in_common * (1 + in_common)
    unrepaired *= QUESTION_FIRST if question_first else 1
    return max(MIN_SHARE, 1 - math.sqrt(BUDGET / max(unrepaired, BUDGET)))


def saves_enough(stored_tokens: int, rows: int, cost: float) -> bool:
    """Say whether reuse is worth its error, where a full prefill has `rows` rows.

    Repair takes the share `cost` of the time that a full prefill spends on the stored tokens.
    """
    saved = stored_tokens * (1 - cost - LATER_SHARE)
    return saved >= max(MIN_SAVED_ROWS, MIN_SAVED_SHARE * rows)
