"""Exact prefixes on the plain path. A recurrent state cannot be cut back to an earlier token, so
it is kept at the places where later prompts are likely to part from this one."""

from bisect import bisect_right

from prefetch_rag.model.plain_sequence import PlainSequence, State
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.util.lru import Lru

MAX_STATES = 256
# Each boundary costs one more pass over the weights.
MIN_TOKENS = 32


def boundaries_of(match: Match, closed_length: int) -> list[int]:
    """Around the chunks, before the user's last turn, and behind the last message."""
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
        """Returns how many tokens the sequence then holds. The last is left to compute."""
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

    def keep(self, scope: str, sequence: PlainSequence) -> None:
        if self.serves(sequence):
            state = sequence.state()
            size = max(state.size, int(self._states.capacity / MAX_STATES))
            self._states.put((scope, state.ids), state, size)

    def clear(self) -> None:
        self._states.clear()
