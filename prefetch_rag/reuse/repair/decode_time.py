"""Decode-time repair: compute again the stored tokens that an uncertain token attends to.

Stored KV moves the scores almost only where entropy is high, and the first token says little
about where the answer will look. So this half of the repair waits until it can see both.
"""

import math

import torch

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.scores import best_token
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.staleness import Staleness
from prefetch_rag.scheduling.events import Steps

# Entropy in nats. Rows that are surer than the first carry next to none of the divergence.
MIN_ENTROPY, FULL_ENTROPY = 0.2, 1.5
# A token is worth its row where its squared attention times the entropy comes to more than this,
# over the share squared.
PRICE = 0.0007**2
# A step reads all the weights, which costs as much as this many more rows.
STEP_ROWS = 30
MAX_ROUND_TOKENS = 48
# Of the stale tokens, at most this many times the repair share.
BUDGET = 2


class DecodeRepair:
    """This follows the stale tokens of one answer's prompt, and spends its budget on them."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.staleness = Staleness()
        self._encoder = encoder
        self._share = 0.0
        self._budget = self._figure_budget = 0

    def begin(self, staleness: Staleness, inherited: int, share: float) -> None:
        """Start on a prefill whose first `inherited` tokens came from the chat's last turn.

        Those tokens have had their share, so only a figure may spend more on them.
        """
        self.staleness, self._share = staleness, share
        self._budget = math.ceil(BUDGET * share * (staleness.stale >= inherited).sum())
        self._figure_budget = math.ceil(BUDGET * share * len(staleness.stale))

    def before_token(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[list[int]]:
        """Score the next token again if that is worth a step, and return the repaired positions."""
        if (
            self._figure_budget <= 0
            or not len(self.staleness.stale)
            or decoder.entropy < MIN_ENTROPY
        ):
            return []
        is_figure = self._is_figure(decoder)
        # Any other first token does not wait: its entropy is mostly how to open a sentence.
        if not is_figure and (is_first or self._budget <= 0):
            return []
        if repairs := self._choose(decoder, self._figure_budget if is_figure else self._budget):
            self._budget -= len(repairs)
            self._figure_budget -= len(repairs)
            yield from decoder.redo(repairs, remaining)
            self.staleness = self.staleness.without(repairs)
        return repairs

    def _is_figure(self, decoder: Decoder) -> bool:
        return any(map(str.isdigit, self._encoder.backend.decode([best_token(decoder.logits)])))

    def _choose(self, decoder: Decoder, budget: int) -> list[int]:
        stale = torch.from_numpy(self.staleness.stale)
        worth = decoder.attention_weights().cpu()[stale] ** 2
        worth *= min(decoder.entropy, FULL_ENTROPY) * self._share**2 / PRICE
        best, places = worth.topk(min(budget, len(stale), MAX_ROUND_TOKENS))
        if (best - 1).clamp_min(0).sum() < STEP_ROWS:
            return []
        return sorted(stale[places[best > 1]].tolist())
