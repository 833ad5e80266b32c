"""Memory keeps KV between calls: exact openings for any prompt, and each chat's own turns."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.chat import history_key
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.repair.staleness import Staleness
from prefetch_rag.util.lru import Lru

# An entry costs this much beside its tensors, for its objects and for each of its token ids.
ENTRY_BYTES, TOKEN_BYTES = 2048, 64
# Turns are remembered for longer than their KV, so that its loss can be reported.
MAX_TURNS = 50_000
_BLOCK = 256


class Prefix(NamedTuple):
    ids: Sequence[int]
    logits: Tensor | None = None
    """These are the scores of the next token, where the prefix was a whole prompt."""
    staleness: Staleness = Staleness()

    def cut(self, length: int) -> "Prefix":
        return Prefix(self.ids[:length], None, self.staleness.cut(length))


class Turn(NamedTuple):
    """A turn is a prompt and its answer, which only the same conversation repeats."""

    key: str
    """This names every message of the conversation, the answer included."""
    asked: str | None
    """This is the user's text of a first turn, which a prompt without roles may go on from."""
    answer: str

    @classmethod
    def of(cls, prompt: Prompt, answer: str) -> "Turn":
        """Return the turn of a prompt and its `answer`, in the form that `reply_key` gives."""
        before = prompt.history[-1] if prompt.history else prompt.text
        asked = None if prompt.replies else prompt.text[: prompt.user_turn.stop]
        return cls(history_key(before, "assistant", answer), asked, answer)

    def is_opening_of(self, text: str) -> bool:
        if self.asked is None or not text.startswith(self.asked):
            return False
        return text[len(self.asked) :].lstrip().startswith(self.answer)


class Kept(NamedTuple):
    prefix: Prefix
    kv: KVCache
    prompt_length: int = 0


class _Key(NamedTuple):
    """Exact KV is named by its tokens, and approximate KV by its turn."""

    scope: str
    tokens: bytes = b""
    turn: str = ""


def shared_length(first: Sequence[int], second: Sequence[int], one: int = 0, two: int = 0) -> int:
    """Count the tokens that are the same in `first` from `one` on and in `second` from `two` on."""
    length = min(len(first) - one, len(second) - two)
    for start in range(0, length, _BLOCK):
        ours, theirs = (
            first[one + start : one + start + _BLOCK],
            second[two + start : two + start + _BLOCK],
        )
        if ours != theirs:
            pairs = enumerate(zip(ours, theirs, strict=False), start)
            if (at := next((at for at, (a, b) in pairs if a != b), None)) is not None:
                return at
    return length


class RecentPrefixes:
    """This keeps recent prefixes' KV. Only the model's thread may use it, except to clear it."""

    def __init__(self, capacity_bytes: float) -> None:
        self._kept: Lru[_Key, Kept] = Lru(capacity_bytes)
        self._exact: list[_Key] = []
        """These are sorted, so the longest shared opening is a prompt's neighbour."""
        self._first_turns: dict[_Key, Turn] = {}
        self._turns: Lru[tuple[str, str], _Key] = Lru(MAX_TURNS)

    def longest(self, scope: str, ids: list[int], own: Kept | None) -> Kept | None:
        """Return the longest prefix of `ids` that is exact, or part of the conversation's `own`."""
        key = _exact_key(scope, ids)
        if same := self._kept.get(key):  # Asking twice then gives the same bits.
            return same
        at = bisect_left(self._exact, key)
        near = (each for each in self._exact[max(0, at - 1) : at + 1] if each.scope == scope)
        best = max(near, key=lambda it: shared_length(ids, _ids_of(it)), default=key)
        found = [each for each in (self._kept.get(best), own) if each]
        cut = [Kept(it.prefix.cut(shared_length(ids, it.prefix.ids)), it.kv) for it in found]
        return max(
            (it for it in cut if it.prefix.ids), key=lambda it: len(it.prefix.ids), default=None
        )

    def last_turn(self, scope: str, prompt: Prompt) -> tuple[Kept | None, bool]:
        """Return the conversation's latest KV, and whether a later turn's has been dropped."""
        known = (self._turns.get((scope, each)) for each in reversed(prompt.history))
        keys = [key for key in known if key]
        if not prompt.replies:
            own = [
                (len(it.asked or ""), key)
                for key, it in self._first_turns.items()
                if key.scope == scope and it.is_opening_of(prompt.text)
            ]
            keys = [key for _, key in sorted(own, reverse=True)]
        for dropped, key in enumerate(keys):
            if kept := self._kept.get(key):
                return kept, bool(dropped)
        return None, bool(keys)

    def keep(
        self,
        scope: str,
        sequence: TunedSequence,
        prefix: Prefix,
        turn: Turn | None = None,
        prompt_length: int = 0,
    ) -> int:
        """Keep a prefix, and return 0, or else its size in bytes if it alone is too large.

        Approximate KV is kept only for the conversation that its `turn` names.
        """
        length, is_exact = len(prefix.ids), prefix.staleness.is_exact
        turn = turn if turn and turn.answer else None
        if not (self._kept.capacity and (is_exact or turn)):
            return 0
        size = sequence.backend.kv_bytes(length) + ENTRY_BYTES + TOKEN_BYTES * length
        size += 0 if prefix.logits is None else prefix.logits.nbytes
        if size > self._kept.capacity:
            return size
        key = _Key(scope, turn=turn.key) if turn and not is_exact else _exact_key(scope, prefix.ids)
        self._unlist(key)
        kept = Kept(prefix._replace(ids=list(prefix.ids)), sequence.share(length), prompt_length)
        for dropped in self._kept.put(key, kept, size):
            self._unlist(dropped)
        if is_exact:
            insort(self._exact, key)
        if turn:
            self._turns.put((scope, turn.key), key)
            if turn.asked is not None and not is_exact:
                self._first_turns[key] = turn
        return 0

    def _unlist(self, key: _Key) -> None:
        self._first_turns.pop(key, None)
        if self._exact[(at := bisect_left(self._exact, key)) : at + 1] == [key]:
            del self._exact[at]

    def clear(self) -> None:
        self._kept.clear()
        self._exact, self._first_turns = [], {}


def _exact_key(scope: str, ids: Sequence[int]) -> _Key:
    return _Key(scope, np.asarray(ids, ">u4").tobytes())


def _ids_of(key: _Key) -> list[int]:
    ids: list[int] = np.frombuffer(key.tokens, ">u4").tolist()
    return ids
