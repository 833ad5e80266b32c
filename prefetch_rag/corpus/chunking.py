"""Documents are cut into passages, and passages are put into a prompt."""

import re
from dataclasses import dataclass, replace

from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.cutting import Cutter

# A title stands before each of its chunks in a prompt.
TITLE_CHARACTERS = 300
PROMPT = "Answer the question using only these passages.\n\n{context}\n\nQuestion: {question}"


@dataclass(frozen=True)
class Document:
    id: str
    title: str
    text: str


@dataclass(frozen=True)
class Passage:
    chunk: Chunk
    title: str
    document_id: str
    source: str = ""
    """This names the file that the passage came from."""

    @property
    def titled_text(self) -> str:
        return f"{self.title}\n{self.chunk.text}"

    def to_join(self) -> Chunk:
        return replace(self.chunk, original=self, title=self.title)


def split(document: Document, cutter: Cutter, source: str = "") -> list[Passage]:
    text, title = document.text.strip(), document.title[:TITLE_CHARACTERS]
    if cutter.count(title) > cutter.tokens // 3:
        title = cutter.plain_parts(title, cutter.tokens // 3)[0]
    room = cutter.tokens - cutter.count(title)  # The title is embedded with each chunk.
    if cutter.size(text) <= room:
        chunks = [Chunk.of(text, document.id)] if text else []
    else:
        parts = enumerate(cutter.parts(text, room), start=1)
        chunks = [Chunk.of(part, f"{document.id}#{number}") for number, part in parts]
    return [Passage(chunk, title, document.id, source) for chunk in chunks]


def as_task(question: str, passages: list[Passage], prompt: str | None = None) -> str:
    """Put the passages and the question into a prompt. Its other braces stay as they are."""
    context = "\n\n".join(passage.titled_text.strip() for passage in passages)
    parts = {"{context}": context, "{question}": question}
    return re.sub(r"\{(?:context|question)\}", lambda place: parts[place[0]], prompt or PROMPT)
