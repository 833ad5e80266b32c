"""This module tells a prompt's question from its context."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.matching.spans import ChunkMatch

# Where the retriever's query is not known, this much of the user's own words stands for it.
QUESTION_CHARACTERS = 300
_OPENING_LABEL = re.compile(r"^(?:question|query):", re.IGNORECASE | re.MULTILINE)
_CLOSING_LABEL = re.compile(r"\n[\w ]{1,20}:\Z")


class Question(NamedTuple):
    text: str
    is_first: bool
    """This says whether the question stands before the chunks."""


def sources_of(
    prompt: Prompt, chunks: list[ChunkMatch], queries: Iterable[str]
) -> list[ChunkMatch]:
    """Return the chunks that are the prompt's context, and not quoted in a question or a reply."""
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
    """Return the longest recent query that the user's turn holds outside its chunks, or a guess."""
    turn = prompt.user_turn
    # An agent's chunks come behind the user's turn.
    is_before_all = bool(chunks) and all(chunk.start >= turn.stop for chunk in chunks)
    inside = [chunk for chunk in chunks if turn.start <= chunk.start < turn.stop]
    before = prompt.text[turn.start : min((chunk.start for chunk in inside), default=turn.start)]
    after = prompt.text[max((chunk.stop for chunk in inside), default=turn.start) : turn.stop]
    if query := max((q for q in queries if q in before or q in after), key=len, default=None):
        return Question(query, is_first=is_before_all or query not in after)
    is_first = bool(inside) and _asks(before) > _asks(after)
    words = (before if is_first else after).strip() or before.strip()
    words = _CLOSING_LABEL.sub("", _OPENING_LABEL.split(words)[-1]).strip() or words
    return Question(words[-QUESTION_CHARACTERS:], is_first or is_before_all)


def _asks(text: str) -> tuple[bool, bool]:
    """Say whether a text has a question mark, and whether it is more than a label."""
    return "?" in text or "\uff1f" in text, len(text.split()) > 3
