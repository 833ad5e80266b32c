"""The prefix cache holds what earlier calls left in memory and, with `reuse="exact"`, on disk."""

import math

from prefetch_rag.errors import describe
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import ChunkMatch, tokens_of
from prefetch_rag.reuse.prefixes.moved import move, moved_runs
from prefetch_rag.reuse.prefixes.recent import Prefix, RecentPrefixes, Turn
from prefetch_rag.reuse.prefixes.saved import MIN_TOKENS, SavedPrefixes
from prefetch_rag.reuse.prefixes.states import KeptStates
from prefetch_rag.store.folder import Store

DROPPED = (
    "the KV of this conversation's last turn was computed again, because it had been dropped: "
    "other calls filled memory_cap_mb, or something was deleted from the store"
)


class PrefixCache:
    def __init__(self, store: Store, memory_bytes: float, saved: SavedPrefixes | None) -> None:
        self._store = store
        self._recent = RecentPrefixes(memory_bytes)
        self._states = KeptStates(memory_bytes)
        self._saved = saved
        self._mark = store.deletions.mark()

    def _has_lapsed(self, match: Match) -> bool:
        """Say whether any process has deleted anything since a call began."""
        self._follow_deletions()
        return match.lease.mark != self._mark

    def _follow_deletions(self) -> None:
        if (mark := self._store.deletions.mark()) != self._mark:
            self._mark = mark
            self.clear()

    def restore(
        self, sequence: TunedSequence, match: Match, ids: list[int]
    ) -> tuple[Prefix, str | None]:
        """Give the sequence the longest known prefix of `ids`, and return it with any fault."""
        self._follow_deletions()
        scope, prefix = match.lease.scope, Prefix([])
        own, is_dropped = self._recent.last_turn(scope, match.prompt)
        if kept := self._recent.longest(scope, ids, own):
            sequence.restore(kept.kv, len((prefix := kept.prefix).ids))
        if prefix.logits is not None:
            return prefix, None
        if not self._saved:
            return prefix, DROPPED if is_dropped else None
        length, fault = self._saved.load(scope, ids, sequence, len(prefix.ids))
        return Prefix(ids[:length]), fault

    def restore_moved(self, sequence: TunedSequence, match: Match, start: int) -> list[int]:
        """Give the sequence the last turn's tool results that now stand elsewhere behind `start`.

        Return their positions. Their KV is approximate.
        """
        prompt = match.prompt
        if not (
            prompt.has_results and (own := self._recent.last_turn(match.lease.scope, prompt)[0])
        ):
            return []
        runs = moved_runs(own.prefix.ids[: own.prompt_length], prompt.ids[:-1], start)
        for run in runs:
            move(own, run, sequence)
        return [at for run in runs for at in run.positions]

    def keep_exact(self, sequence: TunedSequence, prefix: Prefix, match: Match) -> None:
        """Keep exact KV for any later prompt in the same scope."""
        if not self._has_lapsed(match):
            self._recent.keep(match.lease.scope, sequence, prefix)

    def keep_turn(
        self, sequence: TunedSequence | PlainSequence, whole: Prefix, turn: Turn, match: Match
    ) -> str | None:
        """Keep a prompt with its answer for the conversation's next turn, or say why not."""
        if self._has_lapsed(match):
            return "nothing of this call was stored, because `forget` ran during it"
        if isinstance(sequence, PlainSequence):
            return self.keep_state(sequence, match)
        try:
            return self._keep_tuned(sequence, whole, turn, match)
        except OSError as error:
            return _not_saved(error)

    def _keep_tuned(
        self, sequence: TunedSequence, whole: Prefix, turn: Turn, match: Match
    ) -> str | None:
        length, too_large = len(match.prompt.ids), 0
        if len(whole.ids) > length or not whole.staleness.is_exact or match.prompt.has_results:
            too_large = self._recent.keep(match.lease.scope, sequence, whole, turn, length)
        if self._saved:
            return self._saved.save(match, list(whole.ids), sequence)
        return self._note_on(too_large)

    def keeps_states(self, sequence: PlainSequence) -> bool:
        return self._states.serves(sequence) or bool(self._saved and sequence.can_resume)

    def restore_state(
        self, sequence: PlainSequence, match: Match, ids: list[int]
    ) -> tuple[int, str | None]:
        """Resume a sequence on the plain path. Return how many tokens it holds, and any fault."""
        self._follow_deletions()
        scope = match.lease.scope
        restored = self._states.restore(scope, sequence, ids)
        if not (self._saved and sequence.can_resume):
            return restored, None
        return self._saved.load_state(scope, ids[:-1], sequence, restored)

    def keep_state(self, sequence: PlainSequence, match: Match) -> str | None:
        """Keep the state of a sequence on the plain path, or say why it was not kept."""
        if self._has_lapsed(match):
            return None
        too_large = self._states.keep(match.lease.scope, sequence)
        if not (self._saved and sequence.can_resume):
            return self._note_on(too_large)
        try:
            return self._saved.save_state(match, sequence)
        except OSError as error:
            return _not_saved(error)

    def _note_on(self, too_large: int) -> str | None:
        if not too_large:
            return None
        return (
            f"the KV of this conversation was not kept for its next turn, because it needs "
            f"memory_cap_mb={math.ceil(2 * too_large / 2**20)} or more"
        )

    def misses(self, match: Match, restored: int) -> list[str | None]:
        """Say why each chunk is a miss behind a restored prefix of this length, or None."""
        return [self._why_missed(match.prompt, chunk, restored) for chunk in match.chunks]

    def _why_missed(self, prompt: Prompt, chunk: ChunkMatch, restored: int) -> str | None:
        """Say why a chunk missed. With `reuse="exact"`, a hit must lie in the restored prefix."""
        if not self._saved:
            return chunk.reason
        tokens = tokens_of(prompt, chunk.start, chunk.stop)
        # Its last few tokens may share a saved segment with whatever followed it.
        is_cached = restored > max(tokens.start + len(tokens) // 2, tokens.stop - MIN_TOKENS)
        return None if is_cached else "no earlier prompt began with the same tokens"

    def clear(self) -> None:
        self._recent.clear()
        self._states.clear()


def _not_saved(error: OSError) -> str:
    return f"this prompt's KV was not saved: {describe(error)}"
