"""One copy of the model, answering from the index."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from pathlib import Path

from prefetch_rag.chunk import Chunk, well_formed
from prefetch_rag.config import Settings
from prefetch_rag.corpus.chunking import Passage, as_task
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import Manifest
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source
from prefetch_rag.errors import (
    BusyError,
    ContextWindowError,
    PrefetchRagError,
    UnreachableError,
    describe,
)
from prefetch_rag.reporting.report import Report
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.scheduling.events import Called
from prefetch_rag.serving.protocol import ChatRequest, Ending, Piece
from prefetch_rag.util.threads import in_background

# The embedder reads only the start of a text, and BM25 takes time for every word.
QUERY_CHARACTERS = 4000
_STATUS = {
    ContextWindowError: (400, "context_length_exceeded"),
    BusyError: (429, None),
    UnreachableError: (503, None),
}


class Replica:
    def __init__(self, folder: Path, manifest: Manifest, top_k: int) -> None:
        self._index, self._top_k = Index(folder, manifest), top_k
        self._engine = Engine(Settings(model=manifest.model, store=manifest.store_for(folder)))
        self._engine.bind(Source(self._fetch))
        self._search("Loads the embedder and BM25.")

    def _search(self, query: str) -> list[Passage]:
        return self._index.search(query[:QUERY_CHARACTERS], self._top_k)

    def _fetch(self, query: str) -> list[Chunk]:
        return [it.to_join() for it in self._search(query)]

    def count(self) -> int:
        return len(self._index)

    async def answer(
        self, chat: ChatRequest
    ) -> AsyncGenerator[Piece | Ending | tuple[object, ...], None]:
        """Pieces of text, then an ending or the arguments of a refusal."""
        try:
            async with aclosing(self._answer(chat)) as events:
                async for event in events:
                    yield event
        except PrefetchRagError as error:
            status, code = _STATUS.get(type(error), (400, None))
            yield status, describe(error), code

    async def _answer(self, chat: ChatRequest) -> AsyncGenerator[Piece | Ending, None]:
        began, question = time.perf_counter(), chat.question
        search = in_background(partial(self._search, question))
        passages = await asyncio.wrap_future(search)
        retrieval_s, chunks = time.perf_counter() - began, [each.chunk for each in passages]
        (retrieved := RecentRetrievals()).record(question, chunks)
        turns, shape = chat.shaped(as_task(question, passages))
        answer = self._engine.answer(turns, chat.decoding(), Source(self._fetch, retrieved), shape)
        if chat.ignored:
            answer.report.note(f"these fields were ignored: {', '.join(chat.ignored)}")
        joined: list[Chunk] = []
        calls = []
        async with aclosing(answer.aevents()) as events:
            async for event in events:
                if isinstance(event, Piece):
                    yield event
                elif isinstance(event, Called):
                    calls = event.calls
                elif event.kind == "join":
                    joined += [each.chunk for each in event.data["documents"]]
        sources = [{"id": well_formed(each.id), "text": each.text} for each in chunks + joined]
        # Without its trace, which holds the prompt.
        report = Report(**answer.report.model_dump())
        yield Ending(report=report, sources=sources, retrieval_s=retrieval_s, calls=calls)
