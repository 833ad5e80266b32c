"""Query-guided repair: compute again the tokens that the question attends to most."""

import math

import torch
from torch import Tensor

from prefetch_rag.events import Steps
from prefetch_rag.model.attention import Focus
from prefetch_rag.model.sequence import TunedSequence

# The end of the prompt asks; only this much of it is run twice, however much is not stored.
MAX_ASKING_TOKENS = 64


def repair(
    sequence: TunedSequence,
    ids: list[int],
    start: int,
    stored: set[int],
    question_copy: list[int],
    share: float,
) -> Steps[tuple[Tensor, list[int]]]:
    """Compute `ids` from `start` on, around the `stored` positions that were assembled.

    Returns the next token's logits and the positions of the last pass. `question_copy` stands
    in, behind the prompt, for a question that comes before the chunks and so cannot see them.
    """
    fresh = [at for at in range(start, len(ids)) if at not in stored]
    tail = max(max(stored) + 1, len(ids) - MAX_ASKING_TOKENS)
    count = math.ceil(share * len(stored))
    if count == 0:
        again = fresh
    elif count == len(stored):
        again = list(range(start, len(ids)))
    else:
        layers = len(sequence.kv)
        probe = ids + question_copy
        received = torch.zeros(len(probe), device=sequence.kv.device)
        focus = Focus(tail, range(layers // 2, layers), received)
        yield from sequence.compute(probe, [*fresh, *range(len(ids), len(probe))], focus=focus)
        # Separators and missed chunks compete too: they were computed over unrepaired KV.
        chosen = received[start:tail].topk(count).indices + start
        again = [*sorted(chosen.tolist()), *range(tail, len(ids))]
    logits = yield from sequence.compute(ids, again, keep=1)
    return logits[0], again
