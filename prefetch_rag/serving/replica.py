"""One copy of the model, answering from the index."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from pathlib import Path

from prefetch_rag.chunk import Chunk, well_formed
from prefetch_rag.config import Settings
from prefetch_rag.corpus.chunking import as_task
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.locating import Located, locate, searching
from prefetch_rag.corpus.manifest import Manifest
from prefetch_rag.engine.facade import Engine
from prefetch_rag.errors import (
    BusyError,
    ContextWindowError,
    PrefetchRagError,
    UnreachableError,
    describe,
)
from prefetch_rag.reporting.report import Report
from prefetch_rag.scheduling.events import Called
from prefetch_rag.serving.protocol import ChatRequest, Ending, Piece
from prefetch_rag.util.threads import in_background

_STATUS = {
    ContextWindowError: (400, "context_length_exceeded"),
    BusyError: (429, None),
    UnreachableError: (503, None),
}


class Replica:
    def __init__(self, folder: Path, manifest: Manifest, top_k: int) -> None:
        self._index = Index(folder, manifest)
        self._engine = Engine(Settings(model=manifest.model, store=manifest.store_for(folder)))
        self._search = searching(self._index, top_k)
        self._search("Loads the embedder and BM25.")

    def _locate(self, question: str) -> Located:
        first = [each.original for each in self._search(question)]
        return locate(question, first, self._search, self._engine.prefetch)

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
        search = in_background(partial(self._locate, question))
        passages, source = await asyncio.wrap_future(search)
        retrieval_s, chunks = time.perf_counter() - began, [each.chunk for each in passages]
        turns, shape = chat.shaped(as_task(question, passages))
        answer = self._engine.answer(turns, chat.decoding(), source, shape)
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
