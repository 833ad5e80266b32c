"""KV kept in memory between calls: exact openings for anyone, and each chat's last turn for it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.repair.staleness import Staleness
from prefetch_rag.util.lru import Lru

MAX_PREFIXES = 64


class Prefix(NamedTuple):
    ids: Sequence[int]
    logits: Tensor | None = None
    """For the token after it, where it was a whole prompt."""
    staleness: Staleness = Staleness()

    def cut(self, length: int) -> "Prefix":
        return Prefix(self.ids[:length], None, self.staleness.cut(length))


class Turn(NamedTuple):
    """What only a continuation of the same conversation repeats."""

    asked: str
    """The prompt up to the end of its last user message. Templates may rewrite what follows."""
    number: int
    answer: str
    """As `reply_key` gives it."""

    @classmethod
    def of(cls, prompt: Prompt, answer: str) -> "Turn":
        return cls(prompt.text[: prompt.user_turn.stop], len(prompt.replies), answer)

    def is_continued_by(self, prompt: Prompt) -> bool:
        if not (self.answer and prompt.text.startswith(self.asked)):
            return False
        if prompt.replies:
            return self.answer in prompt.reply_keys[self.number : self.number + 1]
        # A prompt that is one finished string has no roles.
        return prompt.text[len(self.asked) :].lstrip().startswith(self.answer)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class RecentPrefixes:
    def __init__(self, capacity_bytes: float) -> None:
        self._recent: Lru[tuple[str, tuple[int, ...] | Turn], tuple[Prefix, KVCache]] = Lru(
            capacity_bytes
        )

    def longest(self, scope: str, prompt: Prompt, ids: list[int]) -> tuple[Prefix, KVCache] | None:
        """The KV of as many leading tokens of `ids` as this prompt may take from a recent call."""
        # The very same tokens come first, so that asking twice gives the same bits.
        if same := self._recent.get((scope, tuple(ids))):
            return same
        lengths = {
            key: (shared_length(ids, known.ids), known.staleness.is_exact)
            for (own, key), (known, _) in self._recent.items()
            if own == scope and (not isinstance(key, Turn) or key.is_continued_by(prompt))
        }
        best = max(lengths, key=lengths.__getitem__, default=())
        kept = self._recent.get((scope, best))
        return (kept[0].cut(lengths[best][0]), kept[1]) if kept and lengths[best][0] else None

    def keep(
        self, scope: str, sequence: TunedSequence, prefix: Prefix, turn: Turn | None = None
    ) -> None:
        """Approximate KV is kept only for the conversation that its `turn` names."""
        key = tuple(prefix.ids) if prefix.staleness.is_exact else turn
        size = max(
            sequence.backend.kv_bytes(len(prefix.ids)), int(self._recent.capacity / MAX_PREFIXES)
        )
        if key and size <= self._recent.capacity:
            kept = prefix._replace(ids=tuple(prefix.ids)), sequence.share(len(prefix.ids))
            self._recent.put((scope, key), kept, size)

    def clear(self) -> None:
        self._recent.clear()
