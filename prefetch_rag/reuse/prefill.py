"""A prefill restores a prefix, plans, places stored KV, and computes the remaining rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
from torch import Tensor

from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.reuse.assemble import stored_rows
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import tokens_of
from prefetch_rag.reuse.planning import Planner, PrefillPlan
from prefetch_rag.reuse.prefixes.cache import PrefixCache
from prefetch_rag.reuse.prefixes.recent import Prefix
from prefetch_rag.reuse.prefixes.states import boundaries_of
from prefetch_rag.reuse.repair.staleness import Staleness
from prefetch_rag.scheduling.events import Steps


@dataclass
class PrefillResult:
    logits: Tensor
    restored: int = 0
    """This many tokens at the start were in place, or were copied from an earlier call."""
    repaired: list[int] = field(default_factory=list)
    staleness: Staleness = field(default_factory=Staleness)
    share: float = 0
    calibration: Literal["fitted"] | None = None
    notes: list[str | None] = field(default_factory=list)
    misses: list[str | None] = field(default_factory=list)
    """For each chunk of the match, this says why it was a miss, or is None for a hit."""
    unread: int = 0
    """The prefill stopped this many tokens before the end of the prompt."""


@dataclass(frozen=True)
class Prefiller:
    prefixes: PrefixCache
    chunks: ChunkCache
    planner: Planner
    calibration_note: str | None
    aside: Callable[[Callable[[], PrefillPlan]], Steps[PrefillPlan]]
    """This makes a plan without holding up the steps of other calls."""

    def prefill(
        self,
        sequence: TunedSequence,
        match: Match,
        answer: list[int],
        share: float | None,
        held: Prefix | None = None,
        may_stop: bool = False,
    ) -> Steps[PrefillResult]:
        """Compute the prompt and the answer so far. After a join, `held` is already in place.

        With `may_stop` it ends behind the last chunk, unless an earlier call left KV beyond that.
        """
        ids = match.prompt.ids + answer
        sequence.reserve(len(ids))
        prefix, fault = (held, None) if held else self.prefixes.restore(sequence, match, ids)
        if prefix.logits is not None:
            return PrefillResult(
                prefix.logits, len(ids), misses=self.prefixes.misses(match, len(ids))
            )
        prefix = prefix.cut(len(ids) - 1)
        start, may_move = len(prefix.ids), not (held or self.chunks.why_unused or share == 1)
        moved = self.prefixes.restore_moved(sequence, match, start) if may_move else []
        between = sorted(set(range(start, end := max(moved, default=start - 1) + 1)) - set(moved))
        stop = tokens_of(match.prompt, 0, match.context_end or 0).stop if may_stop else 0
        unread = len(ids) - stop if stop > end else 0
        ids = ids[: len(ids) - unread]
        prefix = prefix._replace(staleness=prefix.staleness.extended(np.array(moved, np.int64), []))
        quick_fit = self.chunks.quick_fit
        noise = quick_fit.noise if quick_fit else None
        plan = yield from self.aside(partial(self.planner.plan, match, ids, end, share, noise))
        if len(plan.stale):
            assert quick_fit
            sequence.place(stored_rows(plan, quick_fit))
        rough = plan.rough
        logits = (yield from sequence.compute(ids, between + plan.rows, keep=1, rough=rough))[0]

        if not held and prefix.staleness.is_exact:
            opening = _exact_opening(plan, logits)
            if len(opening.ids) > len(prefix.ids):
                self.prefixes.keep_exact(sequence, opening, match)
        staleness = prefix.staleness.extended(plan.stale, rough)
        name, note = (None, None) if staleness.is_exact else self._calibration()
        notes, misses = [fault, plan.note, note], self.prefixes.misses(match, len(prefix.ids))
        return PrefillResult(
            logits,
            len(prefix.ids),
            plan.repairs,
            staleness,
            plan.share,
            name,
            notes,
            misses,
            unread,
        )

    def prefill_plainly(
        self, sequence: PlainSequence, match: Match, answer: list[int], request: Request
    ) -> Steps[PrefillResult]:
        """Compute from the longest kept state on, and keep the state at each boundary."""
        prompt, encoder, why = match.prompt, self.planner.encoder, sequence.fallback_reason
        closed = encoder.closed_length(request) if isinstance(request, Chat) else len(prompt.text)
        ids, boundaries = prompt.ids + answer, [] if answer else boundaries_of(match, closed)
        restored, fault = self.prefixes.restore_state(sequence, match, ids)
        done = restored
        for boundary in boundaries if self.prefixes.keeps_states(sequence) else ():
            if done < boundary < len(ids):
                yield from sequence.compute(ids, range(done, boundary), keep=1)
                done = boundary
                self.prefixes.keep_state(sequence, match)
        logits = yield from sequence.compute(ids, range(done, len(ids)), keep=1)
        ends = (tokens_of(prompt, chunk.start, chunk.stop).stop for chunk in match.chunks)
        misses = [None if end <= restored else why for end in ends]
        return PrefillResult(logits[0], restored, notes=[why, fault], misses=misses)

    def _calibration(self) -> tuple[Literal["fitted"] | None, str | None]:
        quick_fit = self.chunks.quick_fit
        if not quick_fit:  # only the conversation's own KV has moved
            return None, None
        if quick_fit.absent_reason:
            return None, f"stored KV was used without the quick fit: {quick_fit.absent_reason}"
        return "fitted", self.calibration_note


def _exact_opening(plan: PrefillPlan, logits: Tensor) -> Prefix:
    if plan.placements:
        return Prefix(plan.ids[: plan.placements[0].run.position])
    # The logits are copied, because they are a view of the scores of all calls in the step.
    return Prefix(plan.ids, logits.clone())
