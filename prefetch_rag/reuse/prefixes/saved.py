"""`reuse="exact"`: prompt prefixes that outlive the process."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from torch import Tensor

from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.matching.spans import ChunkMatch
from prefetch_rag.store.segments import Segments
from prefetch_rag.store.tensor_file import MissError

# Part of the stored format: other cuts would give other names.
MIN_TOKENS, MAX_TOKENS = 16, 64


class SavedPrefixes:
    def __init__(self, encoder: PromptEncoder, segments: Segments) -> None:
        self._encoder = encoder
        self._segments = segments

    def load(self, ids: list[int], kv: Tensor, have: int) -> tuple[int, str | None]:
        """Extend the `have` tokens that are in place. Returns how many are, and any fault."""
        for segment in self._segments.of(ids, list(self._cuts(ids))):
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
            kv[..., have : segment.tokens.stop, :] = stored[..., have - segment.tokens.start :, :]
            have = segment.tokens.stop
        return have, None

    def save(
        self,
        prompt: Prompt,
        chunks: list[ChunkMatch],
        ids: list[int],
        kv: Tensor,
        has_forgotten: Callable[[], bool],
    ) -> None:
        """`ids` are the prompt's, then the answer's."""
        segments = list(self._segments.of(ids, list(self._cuts(ids))))
        new = [segment for segment in segments if not segment.path.exists()]
        try:
            for segment in new:
                start, stop = segment.tokens.start, segment.tokens.stop
                end = prompt.ends[stop - 1] if stop < len(prompt.ids) else len(prompt.text)
                text = prompt.text[:end] + self._encoder.backend.decode(ids[len(prompt.ids) : stop])
                begun = [each.key.digest for each in chunks if each.start < end]
                self._segments.write(segment, kv[..., start:stop, :], text, begun)
        finally:
            for segment in new if has_forgotten() else []:
                segment.path.unlink(missing_ok=True)
        self._segments.account(segments, new)

    def _cuts(self, ids: list[int]) -> Iterator[int]:
        """Prompts part at line ends, so segments do too. A cut depends only on what precedes it."""
        start = 0
        for stop, id in enumerate(ids, start=1):
            ends_line = stop - start >= MIN_TOKENS and "\n" in self._encoder.backend.decode([id])
            if ends_line or stop - start == MAX_TOKENS:
                yield (start := stop)
