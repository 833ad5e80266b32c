"""The plan stage chooses which stored KV to load and which rows to compute, without tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.backends.base import Rates
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import ChunkMatch, StoredRun, tokens_of
from prefetch_rag.reuse.payoff import TOO_SHORT, reuse_pays
from prefetch_rag.reuse.repair.budget import commonality, saves_enough, share_within_budget
from prefetch_rag.reuse.repair.look_alikes import look_alike_positions, overlap_positions
from prefetch_rag.reuse.repair.policy import Candidates, RepairPolicy, choose_repairs

SAVES_LITTLE = (
    "the chunks were computed in full, because stored KV would have saved little time after the "
    "repair that this prompt needs"
)
LOOK_ALIKES = (
    "the chunks were computed in full, because some repeat the wording before them, and stored "
    "KV confuses such look-alikes"
)


class Placement(NamedTuple):
    chunk: ChunkMatch
    run: StoredRun


class PrefillPlan(NamedTuple):
    ids: list[int]
    placements: list[Placement]
    question_first: bool
    repairs: list[int]
    """These positions are loaded, and then computed again."""
    stale: NDArray[np.int64]
    """These positions are only loaded."""
    rows: list[int]
    """These are all the positions to compute."""
    share: float
    """This is the repair share that the prompt got. Decode-time repair spends by it too."""
    note: str | None = None
    """This says why stored KV was left unused, if it was."""

    @property
    def rough(self) -> list[int]:
        """Return the rows that may be rounded coarsely: repairs, and text between stored chunks.

        A prompt that leaves no row stale is exact, and rounding must not take that from it.
        """
        if not len(self.stale):
            return []
        start, stop = self.placements[0].run.position, self.placements[-1].run.positions.stop
        return [at for at in self.rows if start <= at < stop]


@dataclass(frozen=True)
class Planner:
    encoder: PromptEncoder
    policy: RepairPolicy
    rates: Rates | None = None
    rough_cost: float = 1

    def plan(
        self, match: Match, ids: list[int], start: int, share: float | None, noise: float | None
    ) -> PrefillPlan:
        """Plan the prompt's `ids` and any answer so far, of which the first `start` are in place.

        A `share` of `None` is chosen by the error budget, from the quick fit's `noise`.
        """
        # The last token is always computed, because its scores are not stored.
        placements = _place(match, range(start, len(ids) - 1))
        stored, note = [run.positions for _, run in placements], None
        is_first = match.question.is_first
        if share is None:
            share = share_within_budget(noise, _commonality(match, ids, stored), is_first)
            if stored and (note := self._why_in_full(match, ids, start, stored, share)):
                placements, stored = [], []
        candidates = Candidates(self.encoder, ids, stored, match.question.text)
        repairs = choose_repairs(self.policy, candidates, share) if stored else []
        is_stale = np.zeros(len(ids), bool)
        for run in stored:
            is_stale[run.start : run.stop] = True
        is_stale[repairs] = False
        stale, rows = np.flatnonzero(is_stale), (start + np.flatnonzero(~is_stale[start:])).tolist()
        return PrefillPlan(ids, placements, is_first, repairs, stale, rows, share, note)

    def _why_in_full(
        self, match: Match, ids: list[int], start: int, stored: list[range], share: float
    ) -> str | None:
        count = sum(map(len, stored))
        if self.rates and not reuse_pays(self.rates, count, share):
            return TOO_SHORT
        if look_alike_positions(ids, stored, overlap_positions(match.prompt, match.chunks)):
            return LOOK_ALIKES
        is_worth_it = saves_enough(count, len(ids) - start, share * self.rough_cost)
        return None if is_worth_it else SAVES_LITTLE


def _commonality(match: Match, ids: list[int], stored: list[range]) -> float:
    """Return what the stored chunks have in common, not counting any text before the first."""
    if not stored:
        return 0
    opening = tokens_of(match.prompt, match.chunks[0].start, match.chunks[0].stop).start
    return commonality(ids, stored, min(opening, stored[0].start))


def _place(match: Match, allowed: range) -> list[Placement]:
    placements, free = [], allowed.start
    for order, chunk in enumerate(match.chunks):
        for at, row, length in chunk.runs(match.prompt) if chunk.entry else ():
            start, stop = max(at, free), min(at + length, allowed.stop)
            if start < stop:
                run = StoredRun(start, row + start - at, stop - start, order)
                placements.append(Placement(chunk, run))
                free = stop
    return placements
