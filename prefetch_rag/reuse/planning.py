"""The plan stage: which stored KV to load, and which rows to compute. It handles no tensor."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.backends.base import Rates
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import ChunkMatch, StoredRun
from prefetch_rag.reuse.payoff import TOO_SHORT, reuse_pays
from prefetch_rag.reuse.repair.look_alikes import look_alike_positions, overlap_positions
from prefetch_rag.reuse.repair.policy import Candidates, RepairPolicy, choose_repairs

DEFAULT_SHARE = 0.15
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
    """Positions that are loaded, and then computed again."""
    stale: NDArray[np.int64]
    """Positions that are only loaded."""
    rows: list[int]
    """All positions to compute."""
    share: float
    """This is the repair share that the prompt got. Decode-time repair spends by it too."""
    note: str | None = None
    """This says why stored KV was left unused, if it was."""


@dataclass(frozen=True)
class Planner:
    encoder: PromptEncoder
    policy: RepairPolicy
    rates: Rates | None = None

    def plan(self, match: Match, ids: list[int], start: int, share: float | None) -> PrefillPlan:
        """Plan the prompt's `ids` and any answer so far, of which the first `start` are in place.

        A `share` of `None` leaves the choice to the planner.
        """
        # The last token is always computed, because its scores are not stored.
        placements = _place(match, range(start, len(ids) - 1))
        stored, note = [run.positions for _, run in placements], None
        if share is None:
            share, shared = DEFAULT_SHARE, overlap_positions(match.prompt, match.chunks)
            if stored and self.rates and not reuse_pays(self.rates, sum(map(len, stored)), share):
                placements, stored, note = [], [], TOO_SHORT
            elif stored and look_alike_positions(ids, stored, shared):
                placements, stored, note = [], [], LOOK_ALIKES
        candidates = Candidates(self.encoder, ids, stored, match.question.text)
        repairs = choose_repairs(self.policy, candidates, share) if stored else []
        is_stale = np.zeros(len(ids), bool)
        for run in stored:
            is_stale[run.start : run.stop] = True
        is_stale[repairs] = False
        stale, rows = np.flatnonzero(is_stale), (start + np.flatnonzero(~is_stale[start:])).tolist()
        is_first = match.question.is_first
        return PrefillPlan(ids, placements, is_first, repairs, stale, rows, share, note)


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
