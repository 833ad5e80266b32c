"""Cutting documents into passages."""

from dataclasses import dataclass

from semantic_text_splitter import TextSplitter

from prefetch_rag.chunk import Chunk

CHUNK_CHARACTERS = 1000
# A document that is nearly one chunk is better kept whole, under its own id.
WHOLE_CHARACTERS = 1600
# A title stands before each of its chunks in a prompt.
TITLE_CHARACTERS = 300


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
    """The file that it came from."""

    @property
    def titled_text(self) -> str:
        return f"{self.title}\n{self.chunk.text}"


def split(document: Document, source: str = "") -> list[Passage]:
    text = document.text.strip()
    if len(text) <= WHOLE_CHARACTERS:
        chunks = [Chunk.of(text, document.id)] if text else []
    else:
        parts = enumerate(TextSplitter(CHUNK_CHARACTERS).chunks(text), start=1)
        chunks = [Chunk.of(part, f"{document.id}#{number}") for number, part in parts]
    title = document.title[:TITLE_CHARACTERS]
    return [Passage(chunk, title, document.id, source) for chunk in chunks]


def as_task(question: str, passages: list[Passage]) -> str:
    context = "\n\n".join(passage.titled_text.strip() for passage in passages)
    return f"Answer the question using only these passages.\n\n{context}\n\nQuestion: {question}"
