"""A retrievable piece of text, whichever framework it came from."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Self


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
    """The framework's own object."""

    @classmethod
    def of(cls, text: str, id: str | None = None, original: Any = None) -> Self:
        # Templates and frameworks trim text, so only the stripped form is sure to be in a prompt.
        text = well_formed(text).strip()
        return cls(id or content_hash(text), text, original)
