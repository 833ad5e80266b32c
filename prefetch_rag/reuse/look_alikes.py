"""Chunks that repeat the wording of what stands before them, as forms and reports do.

A model reads the second copy of a phrase quite unlike the first, and a stored chunk was read as
if it were the first.
"""

from collections.abc import Sequence

PHRASE_TOKENS = 3
# Passages on one subject seldom repeat more than a tenth; reports from one form repeat half.
MIN_REPEATED = 0.25
MIN_REPEATED_TOKENS = 8


def look_alike_positions(ids: list[int], stored: Sequence[range]) -> set[int]:
    """The positions of the runs that are look-alikes."""
    phrases = [tuple(ids[max(0, end - PHRASE_TOKENS) : end]) for end in range(1, len(ids) + 1)]
    first_seen = {phrase: at for at, phrase in reversed(list(enumerate(phrases)))}
    positions: set[int] = set()
    for run in stored:
        repeated = sum(first_seen[phrases[at]] < run.start for at in run)
        if repeated >= max(MIN_REPEATED * len(run), MIN_REPEATED_TOKENS):
            positions.update(run)
    return positions
