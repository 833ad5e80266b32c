"""A match is the result of the match stage: a prompt with its chunks and its question."""

import time
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from prefetch_rag.chunk import Chunk
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.matching.question import Question, find_question, sources_of
from prefetch_rag.reuse.matching.spans import ChunkMatch
from prefetch_rag.store.keys import ChunkKey

SEPARATOR = "\n\n"
# A user's turn with more than this beside its question was probably meant to hold chunks.
TEMPLATE_CHARACTERS = 400


class Lease(NamedTuple):
    """These are the terms on which a call takes and leaves prompt prefixes."""

    scope: str = ""
    """Calls share prefixes only within one scope."""
    mark: tuple[int, int] | None = None
    """The store's deletions had this mark when the call began. If it moves, nothing is kept."""


@dataclass(frozen=True)
class Match:
    prompt: Prompt
    chunks: list[ChunkMatch]
    question: Question
    context_end: int | None
    """The last chunk that is no quotation ends here."""
    lease: Lease
    note: str | None = None

    @classmethod
    def of(cls, prompt: Prompt, chunks: list[ChunkMatch], queries: list[str], lease: Lease) -> Self:
        sources = sources_of(prompt, chunks, queries)
        question, note = find_question(prompt, sources, queries), None
        around = len(prompt.user_turn) - len(question.text)
        if not sources and question.text in queries and around > TEMPLATE_CHARACTERS:
            note = (
                "no chunk that was retrieved for this question was found in the prompt: if they "
                "are summarised, translated or escaped on the way, index them in that form"
            )
        context_end = max((it.stop for it in sources), default=None)
        return cls(prompt, chunks, question, context_end, lease, note)

    @property
    def user_turn(self) -> str:
        return self.prompt.text[self.prompt.user_turn.start : self.prompt.user_turn.stop]

    def holds(self, text: str) -> bool:
        rewritten = (each.rewritten.text for each in self.chunks if each.rewritten)
        return text in self.prompt.text or text in rewritten

    def with_chunk(self, chunk: Chunk, encoder: PromptEncoder) -> tuple[Self, ChunkMatch]:
        """Put a chunk behind the context, or else before the user's turn.

        Raise `ContextWindowError` if the prompt then cannot fit.
        """
        at = self.context_end or self.prompt.user_turn.start
        lead = SEPARATOR if self.context_end else ""
        trail = "" if lead and self.prompt.text.startswith(SEPARATOR, at) else SEPARATOR
        lead += f"{chunk.title}\n" if chunk.title else ""
        prompt = encoder.insert(self.prompt, at, lead + chunk.text + trail)
        shift = len(prompt.text) - len(self.prompt.text)
        moved = [replace(it, start=it.start + shift * (it.start >= at)) for it in self.chunks]
        new = ChunkMatch(chunk.id, ChunkKey.of(chunk.text), at + len(lead), sources=chunk.sources)
        new.retrieved_ns = time.time_ns()
        chunks = sorted([*moved, new], key=lambda each: each.start)
        return replace(self, prompt=prompt, chunks=chunks, context_end=new.stop), new
