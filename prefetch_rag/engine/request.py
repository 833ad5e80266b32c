"""What a caller hands to the engine."""

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import Shape
from prefetch_rag.prefetch.fetch import AsyncSearch, Search
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals


@dataclass(frozen=True)
class Source:
    """A retriever, as the engine sees it."""

    search: Search | None
    """`None` where the LLM is only told what was retrieved, and fetches nothing itself."""
    retrieved: RecentRetrievals | None = None
    identity: int = 0
    """The same for every call to one retriever."""
    look_up: Callable[[list[str]], list[Chunk]] | None = None
    """The chunks that its vector store holds under these ids."""
    is_overheard: bool = False
    """`retrieved` is what the framework showed of any retriever, which may not be all."""
    asearch: AsyncSearch | None = None
    scope: str = ""
    """Calls share prompt prefixes only if their sources have the same scope."""

    @property
    def is_wrapped(self) -> bool:
        return self.retrieved is not None and not self.is_overheard


@dataclass
class Reader:
    loop: asyncio.AbstractEventLoop | None = None
    """Once the answer is being read asynchronously."""


@dataclass(frozen=True)
class Call:
    request: Request
    decoding: Decoding
    source: Source
    shape: Shape
    caller: contextvars.Context
    reader: Reader = field(default_factory=Reader)
