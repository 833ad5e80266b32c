"""This module describes a chunk's place in a prompt, and finds the tokens that the two share."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.matching.rewritten import Piece, Rewritten
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import Entry

# A chunk's tokens rarely differ from the prompt's further than this from its edges, so all those
# in between are compared at once.
_SURE_AFTER = 4


@dataclass
class ChunkMatch:
    """A match is one appearance of a chunk in a prompt."""

    id: str
    key: ChunkKey
    start: int
    is_retrieved: bool = True
    """A chunk that was not retrieved is known only to the store."""
    entry: Entry | None = None
    reason: str | None = None
    rewritten: Rewritten | None = None
    sources: tuple[str, ...] = ()
    retrieved_ns: int = 0
    """A retriever last returned it at this time, which is 0 if none did."""

    @property
    def stop(self) -> int:
        form = self.rewritten
        return self.start + (form.stop - form.start if form else self.key.length)

    def runs(self, prompt: Prompt) -> Iterator["TokenRun"]:
        """Yield the runs in which the prompt has the very tokens of the entry."""
        assert self.entry
        ids, ends = self.entry.ids, self.entry.ends
        pieces = self.rewritten.pieces if self.rewritten else [Piece(0, 0, self.key.length)]
        for at, offset, length in pieces:
            first, last = bisect_right(ends, offset), bisect_right(ends, offset + length)
            for run in matching_runs(
                prompt, self.start + at, ids[first:last], ends[first:last], offset
            ):
                yield TokenRun(run.position, first + run.row, run.length)

    def as_chunk(self, prompt: Prompt) -> Chunk:
        """Return the chunk with its own text, which the prompt may hold in another form."""
        text = self.rewritten.text if self.rewritten else prompt.text[self.start : self.stop]
        return Chunk(self.id, text, sources=self.sources)

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and stop <= self.stop


class TokenRun(NamedTuple):
    """These tokens are the same in the prompt, from `position`, and in an entry, from `row`."""

    position: int
    row: int
    length: int


class StoredRun(NamedTuple):
    """These tokens stand in a prompt from `position`, and in its chunk `order` from `row`."""

    position: int
    row: int
    length: int
    order: int

    @property
    def positions(self) -> range:
        return range(self.position, self.position + self.length)


def tokens_of(prompt: Prompt, start: int, stop: int) -> range:
    """Return the positions of the tokens that end within a stretch of characters."""
    return range(bisect_right(prompt.ends, start), bisect_right(prompt.ends, stop))


def matching_runs(
    prompt: Prompt, start: int, ids: list[int], ends: list[int], offset: int = 0
) -> Iterator[TokenRun]:
    """Align a chunk's own tokens with the prompt's, which may differ around its edges.

    The chunk's character number `offset` stands at `start` in the prompt.
    """
    position, row, length = bisect_right(prompt.ends, start), 0, 0
    while position < len(prompt.ids) and row < len(ids):
        ahead = prompt.ends[position] - start - (ends[row] - offset)
        if ahead == 0 and prompt.ids[position] == ids[row]:
            length += 1
            if length == _SURE_AFTER and (inner := len(ids) - row - _SURE_AFTER) > 0:
                last = position + inner
                if prompt.ids[position : last + 1] == ids[row : row + inner + 1] and (
                    prompt.ends[last] - prompt.ends[position] == ends[row + inner] - ends[row]
                ):
                    position, row, length = last, row + inner, length + inner
        elif length:
            yield TokenRun(position - length, row - length, length)
            length = 0
        position += ahead <= 0
        row += ahead >= 0
    if length:
        yield TokenRun(position - length, row - length, length)
