"""Tool results keep their KV when a template has moved them since the conversation's last turn.

Templates strip earlier reasoning, or put the tools before the newest question. The results behind
such a change keep their tokens, and their KV has seen almost the same text before them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.prefixes.recent import Kept, shared_length

# Shorter runs, and fewer tokens in all, are not worth an approximation.
MIN_RUN, MIN_TOKENS = 48, 128
_SEED, _MAX_TRIES = 16, 8
# The first tokens of a run depend the most on what has changed before it, so they are computed.
_LEAD = 8
_ROWS_AT_ONCE = 512


class MovedRun(NamedTuple):
    """These tokens stood from `was` on in the last turn, and stand from `at` on now."""

    was: int
    at: int
    length: int

    @property
    def positions(self) -> range:
        return range(self.at, self.at + self.length)


def moved_runs(before: Sequence[int], ids: Sequence[int], start: int) -> list[MovedRun]:
    """Find the long runs that two prompts share from `start` on, in the same order."""
    was = min(start, shared_length(before, ids))
    seeds: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for place in range(was, len(before) - _SEED + 1):
        seeds[tuple(before[place : place + _SEED])].append(place)
    runs, at = [], start
    while seeds and at + MIN_RUN <= len(ids):
        places = seeds.get(tuple(ids[at : at + _SEED]), [])
        first = bisect_left(places, was)
        tried = places[first : first + _MAX_TRIES]
        found = (MovedRun(it, at, shared_length(before, ids, it, at)) for it in tried)
        run = max(found, key=lambda each: each.length, default=None)
        if run and run.length >= MIN_RUN:
            runs.append(MovedRun(run.was + _LEAD, at + _LEAD, run.length - _LEAD))
            was, at = run.was + run.length, at + run.length
        else:
            at += 1
    return runs if sum(run.length for run in runs) >= MIN_TOKENS else []


def move(kept: Kept, run: MovedRun, sequence: TunedSequence) -> None:
    """Copy a run's KV to its new place, and turn its keys by the distance that it has moved."""
    rotation = sequence.backend.rotation
    turn = rotation.tables(torch.tensor([run.at - run.was]))
    for offset in range(0, run.length, _ROWS_AT_ONCE):
        stop = min(run.length, offset + _ROWS_AT_ONCE)
        kv = kept.kv.read(run.was + offset, run.was + stop).to(torch.float32, copy=True)
        rotation.rotate_(kv[:, 0], *turn)
        sequence.write(kv, run.at + offset)
