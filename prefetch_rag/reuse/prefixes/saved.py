"""With `reuse="exact"`, this module saves prompt prefixes, so that they outlive the process."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress

from torch import Tensor

from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.store.folder import Store
from prefetch_rag.store.segments import Segment, Segments
from prefetch_rag.store.tensor_file import MissError

# These are part of the stored format, because other cuts would give other names.
MIN_TOKENS, MAX_TOKENS = 16, 64
HOLDS_DELETED = (
    "this prompt was saved only up to a chunk that has been deleted from the store, and that no "
    "retrieval or prebuild has brought since"
)


class SavedPrefixes:
    def __init__(self, encoder: PromptEncoder, store: Store, segments: Segments) -> None:
        self._store = store
        self._encoder = encoder
        self._segments = segments

    def load(
        self, scope: str, ids: list[int], sequence: TunedSequence, have: int
    ) -> tuple[int, str | None]:
        """Extend the `have` tokens that are in place. Return how many then are, and any fault."""
        for segment in self._segments.of(scope, ids, list(self._cuts(ids))):
            if segment.tokens.stop <= have:
                continue
            try:
                stored = self._segments.read(segment)["kv"]
            except MissError as miss:
                return have, _discard(segment, miss)
            sequence.write(stored[..., have - segment.tokens.start :, :], have)
            have = segment.tokens.stop
        return have, None

    def load_state(
        self, scope: str, ids: list[int], sequence: PlainSequence, have: int
    ) -> tuple[int, str | None]:
        """Resume the longest saved state behind `have` tokens. Return its length, and any fault."""
        fault = None
        for place in reversed(self._state_places(scope, ids)[max(have, MIN_TOKENS) :]):
            if not place.path.exists():
                continue
            try:
                if not sequence.write(ids[: place.tokens.stop], self._segments.read(place)):
                    raise MissError("another version of transformers wrote it")
            except MissError as miss:
                fault = _discard(place, miss) or fault
            else:
                self._segments.account([place], [])
                return place.tokens.stop, fault
        return have, fault

    def save(self, match: Match, ids: list[int], sequence: TunedSequence) -> str | None:
        """Save the prompt's `ids` and then the answer's. If not all were saved, say why."""
        allowed = self._allowed(match, ids)
        segments = self._segments.of(match.lease.scope, allowed, list(self._cuts(allowed)))
        self._write(match, ids, list(segments), lambda it: {"kv": sequence.read(it.start, it.stop)})
        return None if allowed is ids else HOLDS_DELETED

    def save_state(self, match: Match, sequence: PlainSequence) -> str | None:
        """Save the whole state of a sequence on the plain path, or say why it must not be."""
        if self._allowed(match, ids := sequence.ids) != ids:
            return HOLDS_DELETED
        places = self._state_places(match.lease.scope, ids)[MIN_TOKENS:]
        self._write(match, ids, places[-1:], lambda _: sequence.read())
        return None

    def _state_places(self, scope: str, ids: list[int]) -> list[Segment]:
        """Return where the state behind each token is saved, in another scope than KV segments."""
        return list(self._segments.of(f"{scope} state", ids, range(1, len(ids) + 1)))

    def _allowed(self, match: Match, ids: list[int]) -> list[int]:
        """Return the `ids` up to the first deleted chunk."""
        if (deleted_at := self._first_deleted(match)) is None:
            return ids
        return ids[: bisect_right(match.prompt.ends, deleted_at)]

    def _write(
        self,
        match: Match,
        ids: list[int],
        segments: list[Segment],
        read: Callable[[range], dict[str, Tensor]],
    ) -> None:
        prompt, new = match.prompt, [segment for segment in segments if not segment.path.exists()]
        try:
            for segment in new:
                stop = segment.tokens.stop
                end = prompt.ends[stop - 1] if stop < len(prompt.ids) else len(prompt.text)
                text = prompt.text[:end] + self._encoder.backend.decode(ids[len(prompt.ids) : stop])
                begun = [each.key.digest for each in match.chunks if each.start < end]
                self._segments.write(segment, read(segment.tokens), text, begun)
        finally:
            for segment in new if self._store.deletions.mark() != match.lease.mark else []:
                segment.path.unlink(missing_ok=True)
        self._segments.account(segments, new)

    def _first_deleted(self, match: Match) -> int | None:
        """Return where the prompt's first deleted chunk begins, and record the others' ids."""
        store, starts, kept = self._store, [], []
        for each in match.chunks:
            if store.admit(each.as_chunk(match.prompt), each.retrieved_ns) is None:
                starts.append(each.start)
            else:
                kept.append(each)
        # A chat may be older than this process, which then knows none of its chunks.
        for start, stop, digest in store.deletions.traces_in(match.prompt.text):
            is_back = digest and store.aliases.id_hashes(digest)
            if not (is_back or any(each.covers(start, stop) for each in kept)):
                starts.append(start)
        return min(starts, default=None)

    def _cuts(self, ids: list[int]) -> Iterator[int]:
        """Yield where to cut segments, which is at line ends, as prompts part there too.

        A cut depends only on what precedes it.
        """
        start = 0
        for stop, id in enumerate(ids, start=1):
            ends_line = stop - start >= MIN_TOKENS and "\n" in self._encoder.backend.decode([id])
            if ends_line or stop - start == MAX_TOKENS:
                yield (start := stop)


def _discard(segment: Segment, miss: MissError) -> str | None:
    """Delete a file that cannot be used, so that this call saves it anew, and say why."""
    if not segment.path.exists():
        return None
    with suppress(OSError):
        segment.path.unlink()
    return f"a saved prefix was not used: {miss}"
