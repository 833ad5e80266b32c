"""The prefix cache: what earlier calls left in memory and, with `reuse="exact"`, on disk."""

from collections.abc import Callable

from torch import Tensor

from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import ChunkMatch, tokens_of
from prefetch_rag.reuse.prefixes.recent import Prefix, RecentPrefixes, Turn
from prefetch_rag.reuse.prefixes.saved import MIN_TOKENS, SavedPrefixes
from prefetch_rag.reuse.prefixes.states import KeptStates
from prefetch_rag.store.folder import Store


class PrefixCache:
    def __init__(self, store: Store, memory_bytes: float, saved: SavedPrefixes | None) -> None:
        self._store = store
        self._recent = RecentPrefixes(memory_bytes)
        self.states = KeptStates(memory_bytes)
        self._saved = saved
        self._last_forget = store.last_forget()

    def follow_forgets(self) -> None:
        if (last_forget := self._store.last_forget()) != self._last_forget:  # by any process
            self._last_forget = last_forget
            self.clear()

    def restore(self, prompt: Prompt, ids: list[int], kv: Tensor) -> tuple[Prefix, str | None]:
        """Copy the longest prefix of `ids` into `kv`. Also returns any fault."""
        self.follow_forgets()
        prefix = self._recent.longest(prompt, ids) or Prefix([], kv[..., :0, :])
        kv[..., : len(prefix.ids), :] = prefix.kv
        if not self._saved or prefix.logits is not None:
            return prefix, None
        length, fault = self._saved.load(ids, kv, len(prefix.ids))
        return Prefix(ids[:length], kv), fault

    def keep_exact(self, prefix: Prefix) -> None:
        """For any later prompt."""
        self._recent.keep(prefix)

    def keep_turn(
        self, whole: Prefix, turn: Turn, match: Match, has_forgotten: Callable[[], bool]
    ) -> None:
        """A prompt with its answer, for the conversation's next turn. Raises `OSError`."""
        if len(whole.ids) > len(match.prompt.ids) or not whole.staleness.is_exact:
            self._recent.keep(whole, turn)
        if self._saved:
            for chunk in match.chunks:  # so that `forget` finds them
                for source in chunk.sources:
                    self._store.sources.add(source, chunk.key)
                self._store.aliases.add(chunk.id, chunk.key)
            self._saved.save(match.prompt, match.chunks, list(whole.ids), whole.kv, has_forgotten)

    def why_missed(self, prompt: Prompt, chunk: ChunkMatch, restored: int) -> str | None:
        """With `reuse="exact"`, a chunk is a hit where it lay in the restored prefix."""
        if not self._saved:
            return chunk.reason
        tokens = tokens_of(prompt, chunk.start, chunk.stop)
        # Its last few tokens may share a saved segment with whatever followed it.
        is_cached = restored > max(tokens.start + len(tokens) // 2, tokens.stop - MIN_TOKENS)
        return None if is_cached else "no earlier prompt began with the same tokens"

    def clear(self) -> None:
        self._recent.clear()
        self.states.clear()
