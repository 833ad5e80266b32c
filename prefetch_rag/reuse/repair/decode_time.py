"""Decode-time repair: compute again the stored tokens that an uncertain token attends to.

Stored KV moves the scores almost only where entropy is high, and the first token says little
about where the answer will look. So this half of the repair waits until it can see both.
"""

import math

import torch
from torch import Tensor

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.staleness import Staleness
from prefetch_rag.scheduling.events import Steps

# Entropy in nats. Rows that are surer than the first carry next to none of the divergence.
MIN_ENTROPY, FULL_ENTROPY = 0.2, 1.5
# A token is worth its row where its error, its squared attention and the entropy come to more than
# this, over the share squared. With learned head weights that product is in nats.
PRICE, LEARNED_PRICE = 0.0007**2, 4e-6
# A step reads all the weights, which costs as much as this many more rows.
STEP_ROWS = 30
MAX_ROUND_TOKENS = 48
# Of the stale tokens, at most this many times the repair share.
BUDGET = 2


class DecodeRepair:
    """The stored tokens of one answer's prompt that have not been computed again."""

    def __init__(self, encoder: PromptEncoder, share: float, head_weights: Tensor | None) -> None:
        self.staleness = Staleness()
        self.redid_look_alikes = False
        self._encoder = encoder
        self._share = share
        self._head_weights = head_weights
        self._price = PRICE if head_weights is None else LEARNED_PRICE
        self._inherited = 0
        self._budget = self._figure_budget = 0

    def begin(self, staleness: Staleness, inherited: int) -> None:
        """Take in a reading, whose first tokens were `inherited` from the chat's last turn.

        Those have had their share. Only a figure may spend more on them.
        """
        self.staleness, self._inherited = staleness, inherited
        new = sum(at >= inherited for at in staleness.errors)
        self._budget = math.ceil(BUDGET * self._share * new)
        self._figure_budget = math.ceil(BUDGET * self._share * len(staleness.errors))

    def before_token(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[set[int]]:
        """Score the next token again if that is worth a step. Returns the repaired positions."""
        if not self.staleness.errors or self._figure_budget <= 0 or decoder.entropy < MIN_ENTROPY:
            return set()
        is_figure = self._is_figure(decoder)
        # Any other first token does not wait: its entropy is mostly how to open a sentence.
        if not is_figure and (is_first or self._budget <= 0):
            return set()
        repairs = self._choose(decoder, self._figure_budget if is_figure else self._budget)
        self._budget -= len(repairs)
        self._figure_budget -= len(repairs)
        again = set(repairs)
        alike = {at for at in self.staleness.look_alikes if is_figure or at >= self._inherited}
        if repairs & alike:
            # They compete for the same attention, so repairing some would favour those. What was
            # computed behind them has seen their stale KV.
            repairs |= alike
            behind = range(min(alike), len(decoder.ids) - 1)
            again = repairs.union(at for at in behind if at not in self.staleness.errors)
            self.redid_look_alikes = True
        if again:
            yield from decoder.redo(sorted(again), remaining)
            self.staleness = self.staleness.without(repairs)
        return repairs

    def _is_figure(self, decoder: Decoder) -> bool:
        return any(map(str.isdigit, self._encoder.backend.decode([int(decoder.logits.argmax())])))

    def _choose(self, decoder: Decoder, budget: int) -> set[int]:
        errors = self.staleness.errors
        stale, squares = (
            torch.tensor(list(errors)),
            decoder.attention_weights(self._head_weights).cpu() ** 2,
        )
        worth = squares[stale] * torch.tensor(list(errors.values()))
        worth *= min(decoder.entropy, FULL_ENTROPY) * self._share**2 / self._price
        best, places = worth.topk(min(budget, len(stale), MAX_ROUND_TOKENS))
        if (best - 1).clamp_min(0).sum() < STEP_ROWS:
            return set()
        return set(stale[places[best > 1]].tolist())
