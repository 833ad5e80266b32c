"""Finding chunks and the question in a prompt that a framework rendered."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.rewritten import Piece, Rewritten
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import Entry

# Where the retriever's query is not known, this much of the user's own words stands for it.
QUESTION_CHARACTERS = 300
PHRASE_CHARACTERS = 32


@dataclass
class ChunkMatch:
    """One appearance of a chunk in a prompt."""

    id: str
    key: ChunkKey
    start: int
    entry: Entry | None = None
    reason: str | None = None
    rewritten: Rewritten | None = None

    @property
    def stop(self) -> int:
        form = self.rewritten
        return self.start + (form.stop - form.start if form else self.key.length)

    def runs(self, prompt: Prompt) -> Iterator["Run"]:
        """Where the prompt has the very tokens of the entry."""
        assert self.entry
        ids, ends = self.entry.ids, self.entry.ends
        pieces = self.rewritten.pieces if self.rewritten else [Piece(0, 0, self.key.length)]
        for at, offset, length in pieces:
            first, last = bisect_right(ends, offset), bisect_right(ends, offset + length)
            own_ends = [end - offset for end in ends[first:last]]
            for run in matching_runs(prompt, self.start + at, ids[first:last], own_ends):
                yield run._replace(row=first + run.row)

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and stop <= self.stop


class Run(NamedTuple):
    """Tokens that are the same in the prompt, from `position`, and in an entry, from `row`."""

    position: int
    row: int
    length: int


class Question(NamedTuple):
    text: str
    is_first: bool
    """It stands before the chunks and not after them."""


def tokens_of(prompt: Prompt, start: int, stop: int) -> range:
    """The positions of the tokens that end within a stretch of characters."""
    return range(bisect_right(prompt.ends, start), bisect_right(prompt.ends, stop))


def matching_runs(prompt: Prompt, start: int, ids: list[int], ends: list[int]) -> Iterator[Run]:
    """Align a chunk's own tokens with the prompt's, which may differ around its edges."""
    position, row, length = bisect_right(prompt.ends, start), 0, 0
    while position < len(prompt.ids) and row < len(ids):
        ahead = prompt.ends[position] - start - ends[row]
        if ahead == 0 and prompt.ids[position] == ids[row]:
            length += 1
        elif length:
            yield Run(position - length, row - length, length)
            length = 0
        position += ahead <= 0
        row += ahead >= 0
    if length:
        yield Run(position - length, row - length, length)


def is_coincidence(text: str, start: int, stop: int) -> bool:
    """Whether a stored text is just a phrase of some line here, as a stored heading may be."""
    return stop - start < PHRASE_CHARACTERS and text[stop : stop + 1] not in ("", "\n", "<")


def sources_of(
    prompt: Prompt, chunks: list[ChunkMatch], queries: Iterable[str]
) -> list[ChunkMatch]:
    """The chunks that are the prompt's context, and not quoted in a question or a reply."""
    quoting = [*queries, *prompt.replies]

    def is_quoted(chunk: ChunkMatch) -> bool:
        own = prompt.text[chunk.start : chunk.stop]
        return any(
            prompt.text.startswith(text, chunk.start - offset)
            for text in quoting
            if len(text) > len(own) and (offset := text.find(own)) >= 0
        )

    return [chunk for chunk in chunks if not is_quoted(chunk)]


def find_question(prompt: Prompt, chunks: list[ChunkMatch], queries: Iterable[str]) -> Question:
    """The longest recent query that the user's turn holds outside its chunks, or a guess."""
    turn = prompt.user_turn
    inside = [chunk for chunk in chunks if turn.start <= chunk.start < turn.stop]
    before = prompt.text[turn.start : min((chunk.start for chunk in inside), default=turn.start)]
    after = prompt.text[max((chunk.stop for chunk in inside), default=turn.start) : turn.stop]
    if query := max((q for q in queries if q in before or q in after), key=len, default=None):
        return Question(query, is_first=query not in after)
    is_first = bool(inside) and _asks(before) > _asks(after)
    words = (before if is_first else after).strip() or before.strip()
    return Question(words[-QUESTION_CHARACTERS:], is_first)


def _asks(text: str) -> tuple[bool, bool]:
    """How much a text looks like a question: a question mark, or more than a label."""
    return "?" in text or "\uff1f" in text, len(text.split()) > 3
