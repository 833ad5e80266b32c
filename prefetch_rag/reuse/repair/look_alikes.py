"""Look-alikes repeat the wording before them with other facts in it, as forms and reports do.

A model tells such copies apart by having read one behind the other, and a stored chunk was read
as if it were the first. Text that neighbours share is the same in both, so nothing can be confused.
"""

from collections.abc import Sequence

import numpy as np

from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.matching.spans import ChunkMatch, tokens_of
from prefetch_rag.reuse.repair.words import first_places

PHRASE_TOKENS = 3
_TOKEN_BITS = 63 // PHRASE_TOKENS
# Passages on one subject seldom repeat more than a tenth; reports from one form repeat half.
MIN_REPEATED = 0.25
MIN_REPEATED_TOKENS = 8
MIN_OVERLAP_CHARACTERS = 16
# Each costs a search, and a line of dashes begins everywhere.
MAX_OVERLAP_TRIES = 8


def look_alike_positions(ids: list[int], stored: Sequence[range], shared: set[int]) -> set[int]:
    """Return the positions of the runs that are look-alikes, but for those that are `shared`."""
    tokens, phrases = np.array(ids) + 1, np.zeros(len(ids), np.int64)
    for back in range(min(PHRASE_TOKENS, len(ids))):
        phrases[back:] |= tokens[: len(ids) - back] << (_TOKEN_BITS * back)
    first_seen = first_places(np.unique(phrases, return_inverse=True)[1])
    is_own = np.ones(len(ids), bool)
    is_own[[at for at in shared if at < len(ids)]] = False
    positions: set[int] = set()
    for run in stored:
        own = run.start + np.flatnonzero(is_own[run.start : run.stop])
        # A phrase that the chunk repeats, such as a table's rule, is old to it the second time.
        repeated = len(set(first_seen[own[first_seen[own] < run.start]].tolist()))
        if repeated >= max(MIN_REPEATED * len(own), MIN_REPEATED_TOKENS):
            positions.update(own.tolist())
    return positions


def overlap_positions(prompt: Prompt, chunks: Sequence[ChunkMatch]) -> set[int]:
    """Return where a chunk continues an earlier one, leads into its start, or copies it."""
    texts = [prompt.text[chunk.start : chunk.stop] for chunk in chunks]
    positions: set[int] = set()
    for number, (chunk, text) in enumerate(zip(chunks, texts, strict=True)):
        earlier = texts[:number]
        head = max((overlap(other, text) for other in earlier), default=0)
        tail = max((overlap(text, other) for other in earlier), default=0)
        positions.update(tokens_of(prompt, chunk.start, chunk.start + head))
        positions.update(tokens_of(prompt, chunk.stop - tail, chunk.stop))
    return positions


def overlap(first: str, second: str) -> int:
    """Return how many characters end the first text and begin the second, unless they are few."""
    opening, at = second[:MIN_OVERLAP_CHARACTERS], -1
    for _ in range(MAX_OVERLAP_TRIES):
        if (at := first.find(opening, max(at + 1, len(first) - len(second)))) < 0:
            break
        if second.startswith(first[at:]):
            return len(first) - at
    return 0
