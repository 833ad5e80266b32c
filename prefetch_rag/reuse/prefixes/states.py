"""This module keeps exact prefixes in memory for the plain path.

A recurrent state cannot be cut back to an earlier token, so it is kept at the places where later
prompts are likely to part from this one.
"""

from bisect import bisect_right

from prefetch_rag.model.plain_sequence import PlainSequence, State
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.prefixes.recent import ENTRY_BYTES, TOKEN_BYTES
from prefetch_rag.util.lru import Lru

# Each boundary costs one more pass over the weights.
MIN_TOKENS = 32


def boundaries_of(match: Match, closed_length: int) -> list[int]:
    """Return the places around the chunks, before the user's turn and behind the last message."""
    prompt, chunks = match.prompt, match.chunks
    starts = [prompt.user_turn.start, *(each.start for each in chunks[:1])]
    boundaries = [0]
    for at in sorted(bisect_right(prompt.ends, it) for it in (*starts, *(c.stop for c in chunks))):
        if at - boundaries[-1] >= MIN_TOKENS:
            boundaries.append(at)
    closed = min(bisect_right(prompt.ends, closed_length), len(prompt.ids) - 1)
    return sorted({*boundaries, closed} - {0})


class KeptStates:
    def __init__(self, capacity_bytes: float) -> None:
        self._states: Lru[tuple[str, tuple[int, ...]], State] = Lru(capacity_bytes)

    def serves(self, sequence: PlainSequence) -> bool:
        return sequence.can_resume and self._states.capacity > 0

    def restore(self, scope: str, sequence: PlainSequence, ids: list[int]) -> int:
        """Resume the longest state before the last token, and return how many tokens it holds."""
        head = tuple(ids[:-1])
        fitting = (
            key
            for (own, key), _ in self._states.items()
            if own == scope and head[: len(key)] == key
        )
        state = self._states.get((scope, max(fitting, key=len, default=())))
        if not (state and self.serves(sequence)):
            return 0
        sequence.resume(state)
        return len(state.ids)

    def keep(self, scope: str, sequence: PlainSequence) -> int:
        """Keep a state, and return 0, or else its size in bytes if it alone is too large."""
        if not self.serves(sequence):
            return 0
        state = sequence.state()
        size = state.size + ENTRY_BYTES + TOKEN_BYTES * len(state.ids)
        self._states.put((scope, state.ids), state, size)
        return size if size > self._states.capacity else 0

    def clear(self) -> None:
        self._states.clear()
