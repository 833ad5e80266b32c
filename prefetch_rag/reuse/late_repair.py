"""Repair on doubt: compute again the stored tokens that an unsure answer is looking at.

Stored KV moves the scores almost only where the model is unsure, and the first token says little
about where the answer will look. So this half of the repair waits until it can see both.
"""

import math

import torch

from prefetch_rag.events import Steps
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.prompt import PromptWriter

# Entropy in nats. Rows that are surer than the first carry next to none of the divergence.
MIN_DOUBT, FULL_DOUBT = 0.2, 1.5
# A token is worth its row where attention times the root of the doubt exceeds this, over the share.
PRICE = 0.0007
# A step reads all the weights, which costs as much as this many more rows.
STEP_ROWS = 30
MAX_ROUND_TOKENS = 48
# Of the stale tokens, at most this many times the repair share.
BUDGET = 2
# The KV of a look-alike chunk is about this many times further off than another's.
LOOK_ALIKE_ERROR = 3


class LateRepair:
    """The stored tokens of one answer's prompt that have not been computed again."""

    def __init__(self, writer: PromptWriter, share: float) -> None:
        self.stale: set[int] = set()
        self.redid_look_alikes = False
        self._writer = writer
        self._share = share
        self._look_alike: set[int] = set()
        self._budget = 0

    def add(self, stale: set[int], look_alike: set[int], kept: int = 0) -> None:
        """Take in a reading, which replaced every position from `kept` on."""
        self.stale = {at for at in self.stale if at < kept} | stale
        self._look_alike = {at for at in self._look_alike if at < kept} | look_alike
        self._budget = math.ceil(BUDGET * self._share * len(self.stale))

    def before_token(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[set[int]]:
        """Score the next token again if that is worth a step. Returns the repaired positions."""
        if not (self.stale and self._budget) or (is_first and not self._is_figure(decoder)):
            return set()
        repairs = self._choose(decoder)
        self._budget -= len(repairs)
        again = set(repairs)
        if repairs & self._look_alike:
            # They compete for the same attention, so repairing some would favour those. What was
            # computed behind them has seen their stale KV.
            repairs |= self._look_alike & self.stale
            behind = range(min(self._look_alike), len(decoder.ids) - 1)
            again = repairs.union(at for at in behind if at not in self.stale)
            self._look_alike, self.redid_look_alikes = set(), True
        if again:
            yield from decoder.redo(sorted(again), remaining)
            self.stale -= repairs
        return repairs

    def _is_figure(self, decoder: Decoder) -> bool:
        """Any other first token is not kept waiting: its doubt is mostly how to open a sentence."""
        return any(map(str.isdigit, self._writer.backend.decode([int(decoder.logits.argmax())])))

    def _choose(self, decoder: Decoder) -> set[int]:
        if (doubt := decoder.entropy) < MIN_DOUBT:
            return set()
        gaze, stale = decoder.gaze().cpu(), torch.tensor(sorted(self.stale))
        gaze[list(self._look_alike)] *= LOOK_ALIKE_ERROR
        worth = gaze[stale] * math.sqrt(min(doubt, FULL_DOUBT)) * self._share / PRICE
        best, places = worth.topk(min(self._budget, len(stale), MAX_ROUND_TOKENS))
        # Divergence grows with the square of an error.
        if (best.square() - 1).clamp_min(0).sum() < STEP_ROWS:
            return set()
        return set(stale[places[best > 1]].tolist())
