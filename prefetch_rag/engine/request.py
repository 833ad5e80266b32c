"""A caller hands the engine a `Call`, whose `Source` describes the retrieval behind it."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding, Method
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.model.text.shape import Shape
from prefetch_rag.prefetch.fetch import AsyncSearch, Search
from prefetch_rag.reporting.report import RetrievalReport
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.store.origins import Origin


@dataclass(frozen=True)
class Way:
    """A way is all the steps that took chunks to a prompt, which can be run with a new query."""

    search: Search | None
    asearch: AsyncSearch | None = None
    """This is used where there is no `search`, or where that turns out to be unimplemented."""
    identity: int = 0
    """This is the same for every call to one retriever."""
    chunks: Sequence[Chunk] | None = ()
    """The way gave these chunks for this prompt.

    It is `None` if no retrieval is tied to the call.
    """
    context: contextvars.Context | None = None
    """These are the context variables that the retrieval saw."""


@dataclass(frozen=True)
class Source:
    """A source is what the engine knows of the retrieval behind a call."""

    way: Way | None
    """Without a way, nothing is fetched mid-answer."""
    retrieved: RecentRetrievals | None = None
    look_up: Callable[[list[str]], list[Chunk]] | None = None
    """This returns the chunks that the retriever's vector store holds under some ids."""
    is_overheard: bool = False
    """If true, `retrieved` holds what the framework showed of any retriever, and may lack some."""
    scope: str = ""
    """Calls share prompt prefixes only if their sources have the same scope."""
    why_no_way: str | None = None
    """This says why a call that asked for fetches gets none."""
    looked_ahead: Sequence[RetrievalReport] = ()
    origin: Callable[[], Origin] | None = None
    """This names the source that the retrieved chunks come from, which may take a while."""

    @property
    def is_wrapped(self) -> bool:
        return self.retrieved is not None and not self.is_overheard


@dataclass
class Reader:
    loop: asyncio.AbstractEventLoop | None = None
    """This is set once the answer is being read asynchronously."""


@dataclass(frozen=True)
class Call:
    request: Request
    decoding: Decoding
    source: Source
    shape: Shape
    caller: contextvars.Context
    method: Method
    reader: Reader = field(default_factory=Reader)
