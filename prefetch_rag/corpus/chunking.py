"""Cutting documents into passages."""

from dataclasses import dataclass

from semantic_text_splitter import TextSplitter

from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.reading import Document

CHUNK_CHARACTERS = 1000
# A document that is nearly one chunk is better kept whole, under its own id.
WHOLE_CHARACTERS = 1600


@dataclass(frozen=True)
class Passage:
    chunk: Chunk
    title: str
    document_id: str

    @property
    def titled_text(self) -> str:
        return f"{self.title}\n{self.chunk.text}"


def split(document: Document) -> list[Passage]:
    text = document.text.strip()
    if len(text) <= WHOLE_CHARACTERS:
        chunks = [Chunk.of(text, document.id)] if text else []
    else:
        parts = enumerate(TextSplitter(CHUNK_CHARACTERS).chunks(text), start=1)
        chunks = [Chunk.of(part, f"{document.id}#{number}") for number, part in parts]
    return [Passage(chunk, document.title, document.id) for chunk in chunks]
