"""What a caller hands to the engine."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import Shape
from prefetch_rag.prefetch.fetch import Search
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

    @property
    def is_wrapped(self) -> bool:
        return self.retrieved is not None and not self.is_overheard


@dataclass(frozen=True)
class Call:
    request: Request
    decoding: Decoding
    source: Source
    shape: Shape
    caller: contextvars.Context
    has_forgotten: Callable[[], bool]
    """Whether `forget` has run since the call was made."""
