"""A chunk is a retrievable piece of text, whichever framework it came from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

# LlamaIndex, and LangChain's loaders and parent retrievers, name a chunk's document under these
# metadata keys.
SOURCE_KEYS = ("ref_doc_id", "doc_id", "source")


def content_hash(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def well_formed(text: str) -> str:
    """Replace lone surrogates, which PDF extractors leave behind and tokenizers refuse."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass(frozen=True)
class Chunk:
    id: str
    text: str
    original: Any = field(default=None, compare=False, repr=False)
    """This is the framework's own document or node."""
    sources: tuple[str, ...] = field(default=(), compare=False)
    """These are the ids of the document that the chunk was cut from."""
    title: str = field(default="", compare=False)
    """This line is put above the chunk if it joins a prompt."""

    @classmethod
    def of(
        cls,
        text: str,
        id: str | None = None,
        original: Any = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        named = ((metadata or {}).get(key) for key in SOURCE_KEYS)
        # LlamaIndex writes "None" for a node without a document.
        sources = {str(it): None for it in named if it not in (None, "", "None")}
        # Templates and frameworks trim text, so only the stripped form is sure to be in a prompt.
        text = well_formed(text).strip()
        return cls(id or content_hash(text), text, original, tuple(sources))
