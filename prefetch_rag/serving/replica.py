"""A replica is one copy of the model, which answers from the index."""

import asyncio
import logging
import time
from contextlib import aclosing
from functools import partial

from prefetch_rag.chunk import Chunk, well_formed
from prefetch_rag.corpus.chunking import as_task
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.locating import Located, locate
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
from prefetch_rag.serving.dispatch import Events
from prefetch_rag.serving.follow_ups import searches_for
from prefetch_rag.serving.plan import Plan
from prefetch_rag.serving.protocol import ChatRequest, Ending, Piece, Refusal
from prefetch_rag.util.threads import in_background

logger = logging.getLogger(__name__)

_STATUS = {ContextWindowError: (400, "context_length_exceeded"), BusyError: (429, None)}


class Replica:
    copies = 1

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._index = Index(plan.folder, plan.manifest)
        self._engine = Engine(plan.settings)
        self._index.search("This loads the embedder and BM25.", 1)

    async def check(self) -> object:
        """Raise unless the index can be reached."""
        return await asyncio.wrap_future(in_background(partial(len, self._index)))

    async def answer(self, chat: ChatRequest) -> Events:
        """Yield the pieces of an answer and then its ending, or raise a `Refusal`."""
        try:
            async with aclosing(self._answer(chat)) as events:
                async for event in events:
                    yield event
        except UnreachableError as error:  # its message names our folders and hosts
            logger.warning("%s", describe(error))
            raise Refusal(503, "the index or its Chroma server cannot be reached now") from error
        except PrefetchRagError as error:
            status, code = _STATUS.get(type(error), (400, None))
            raise Refusal(status, describe(error), code) from error

    def _locate(self, chat: ChatRequest) -> Located:
        searches = searches_for([each.as_message() for each in chat.messages])
        first, rank = searches.run(self._index.search, self._plan.top_k)

        def search(query: str) -> list[Chunk]:
            return [each.to_join() for each in rank(query, self._plan.top_k)]

        return locate(searches.queries[-1], first, search, self._engine.prefetch)

    async def _answer(self, chat: ChatRequest) -> Events:
        began = time.perf_counter()
        passages, source = await asyncio.wrap_future(in_background(partial(self._locate, chat)))
        retrieval_s, chunks = time.perf_counter() - began, [each.chunk for each in passages]
        turns, shape = chat.shaped(as_task(chat.question, passages, self._plan.prompt))
        answer = self._engine.answer(turns, chat.decoding(self._plan.settings), source, shape)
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
        # The copy leaves out the trace, which holds the prompt.
        report = Report(**answer.report.model_dump())
        yield Ending(report=report, sources=sources, retrieval_s=retrieval_s, calls=calls)
