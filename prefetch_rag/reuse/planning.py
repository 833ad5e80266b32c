"""The plan stage: which stored KV to load, and which rows to compute. It handles no tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import ChunkMatch, StoredRun
from prefetch_rag.reuse.repair.look_alikes import look_alike_positions, overlap_positions
from prefetch_rag.reuse.repair.policy import Candidates, RepairPolicy, choose_repairs


class Placement(NamedTuple):
    chunk: ChunkMatch
    run: StoredRun


class PrefillPlan(NamedTuple):
    ids: list[int]
    placements: list[Placement]
    question_first: bool
    repairs: list[int]
    """Positions that are loaded, and then computed again."""
    stale: list[int]
    """Positions that are only loaded."""
    rows: list[int]
    """All positions to compute."""
    look_alikes: set[int]


@dataclass(frozen=True)
class Planner:
    encoder: PromptEncoder
    policy: RepairPolicy
    repair_share: float
    look_alike_shares: float

    def plan(self, match: Match, ids: list[int], start: int) -> PrefillPlan:
        """For the prompt's `ids` and any answer so far, of which the first `start` are in place."""
        # The last token is always computed: its scores are not stored.
        placements = _place(match, range(start, len(ids) - 1))
        stored = [run.positions for _, run in placements]
        repairs, look_alikes = list[int](), set[int]()
        if stored:
            shared = overlap_positions(match.prompt, match.chunks)
            look_alikes, share = look_alike_positions(ids, stored, shared), self.repair_share
            extra = len(look_alikes) * (min(1, self.look_alike_shares * share) - share)
            candidates = Candidates(self.encoder, ids, stored, match.question.text)
            repairs = choose_repairs(self.policy, candidates, share, round(extra))
        stale = sorted(set[int]().union(*stored).difference(repairs))
        rows = sorted(set(range(start, len(ids))).difference(stale))
        is_first = match.question.is_first
        return PrefillPlan(ids, placements, is_first, repairs, stale, rows, look_alikes)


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
