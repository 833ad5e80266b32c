"""Decode-time repair computes again the stored tokens that an uncertain token attends to.

Stored KV moves the scores almost only where entropy is high, and the first token says little
about where the answer will look. So this half of the repair waits until it can see both.

A figure is the exception. One stale digit can make the model sure of another number in the context,
so what a figure attends to is repaired whatever its entropy, and whatever is left of the budget.
"""

import math

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.scores import best_token
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.staleness import Staleness
from prefetch_rag.scheduling.events import Steps

# These entropies are in nats. Rows that are surer than the first carry hardly any divergence.
MIN_ENTROPY, FULL_ENTROPY = 0.2, 1.5
# A token is worth its row where its squared attention times the entropy comes to more than this,
# over the share squared.
PRICE = 0.0007**2
# A step reads all the weights, which costs as much as this many more rows.
STEP_ROWS = 30
MAX_ROUND_TOKENS = 48
# An answer may spend this many times the repair share of the stale tokens, counted in rows.
BUDGET = 2
# It never spends more than this share of them, so it cannot use up the time that reuse saved.
MAX_BUDGET = 0.6
# Reading a row's attention costs about so many rows, and so do the drafts that a repair discards.
LOOK_ROWS, ROUND_ROWS = 1, 8
# A figure is read from a token that gets this much attention. So many are repaired from there on.
FIGURE_ATTENTION, FIGURE_TOKENS = 0.008, 5


class DecodeRepair:
    """This follows the stale tokens of one answer's prompt, and spends its budget on them."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.staleness = Staleness()
        self._encoder = encoder
        self.share = 0.0
        self._budget = 0

    def begin(self, staleness: Staleness, share: float) -> None:
        """Start on a prefill. Stale tokens from the chat's earlier turns count like new ones."""
        self.staleness, self.share = staleness, share
        self._budget = math.ceil(min(BUDGET * share, MAX_BUDGET) * len(staleness.stale))

    def before_token(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[list[int]]:
        """Score the next token again if that is worth a step, and return the repaired positions."""
        if not (self.share and len(self.staleness.stale)):
            return []
        is_figure = self._is_figure(decoder)
        is_unsure = self._budget > 0 and decoder.entropy >= MIN_ENTROPY
        # Any other first token does not wait: its entropy is mostly how to open a sentence.
        if not is_figure and (is_first or not is_unsure):
            return []
        attention = decoder.attention_weights().cpu().numpy()
        chosen = set(self._worth_a_step(attention, decoder.entropy) if is_unsure else ())
        repairs = sorted(chosen.union(self._sources(attention) if is_figure else ()))
        self._budget -= LOOK_ROWS
        if repairs:
            self._budget -= len(repairs) + ROUND_ROWS
            yield from decoder.redo(repairs, remaining)
            self.staleness = self.staleness.without(repairs)
        return repairs

    def _is_figure(self, decoder: Decoder) -> bool:
        return any(map(str.isdigit, self._encoder.backend.decode([best_token(decoder.logits)])))

    def _worth_a_step(self, attention: NDArray[np.float32], entropy: float) -> list[int]:
        stale = self.staleness.stale
        worth = attention[stale] ** 2 * (min(entropy, FULL_ENTROPY) * self.share**2 / PRICE)
        best = np.argsort(-worth, kind="stable")[: min(self._budget, MAX_ROUND_TOKENS)]
        best = best[worth[best] > 1]
        return stale[best].tolist() if (worth[best] - 1).sum() >= STEP_ROWS else []

    def _sources(self, attention: NDArray[np.float32]) -> list[int]:
        """Return the stale tokens that a figure is read from, and those that may continue it."""
        stale = self.staleness.stale
        read = stale[attention[stale] >= FIGURE_ATTENTION]
        sources: list[int] = stale[
            np.isin(stale, read[:, None] + np.arange(FIGURE_TOKENS))
        ].tolist()
        return sources
