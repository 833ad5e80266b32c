"""`reuse="exact"`: prompt prefixes that outlive the process."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress

from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.store.folder import Store
from prefetch_rag.store.segments import Segments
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
        """Extend the `have` tokens that are in place. Returns how many are, and any fault."""
        for segment in self._segments.of(scope, ids, list(self._cuts(ids))):
            if segment.tokens.stop <= have:
                continue
            try:
                stored = self._segments.read(segment)
            except MissError as miss:
                if not segment.path.exists():
                    return have, None
                with suppress(OSError):
                    segment.path.unlink()  # so that this call saves it anew
                return have, f"a saved prefix was not used: {miss}"
            sequence.write(stored[..., have - segment.tokens.start :, :], have)
            have = segment.tokens.stop
        return have, None

    def save(self, match: Match, ids: list[int], sequence: TunedSequence) -> str | None:
        """Save the prompt's `ids` and then the answer's. Returns why not all were, if so."""
        prompt, chunks = match.prompt, match.chunks
        if (deleted_at := self._first_deleted(match)) is not None:
            ids = ids[: bisect_right(prompt.ends, deleted_at)]
        segments = list(self._segments.of(match.lease.scope, ids, list(self._cuts(ids))))
        new = [segment for segment in segments if not segment.path.exists()]
        try:
            for segment in new:
                start, stop = segment.tokens.start, segment.tokens.stop
                end = prompt.ends[stop - 1] if stop < len(prompt.ids) else len(prompt.text)
                text = prompt.text[:end] + self._encoder.backend.decode(ids[len(prompt.ids) : stop])
                begun = [each.key.digest for each in chunks if each.start < end]
                self._segments.write(segment, sequence.read(start, stop), text, begun)
        finally:
            for segment in new if self._store.deletions.mark() != match.lease.mark else []:
                segment.path.unlink(missing_ok=True)
        self._segments.account(segments, new)
        return None if deleted_at is None else HOLDS_DELETED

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
        """Prompts part at line ends, so segments do too. A cut depends only on what precedes it."""
        start = 0
        for stop, id in enumerate(ids, start=1):
            ends_line = stop - start >= MIN_TOKENS and "\n" in self._encoder.backend.decode([id])
            if ends_line or stop - start == MAX_TOKENS:
                yield (start := stop)
