"""The joiner puts the chunks that a fetch has brought into a running call's prompt."""

from contextlib import suppress
from dataclasses import dataclass

from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.recorder import Recorder
from prefetch_rag.errors import ContextWindowError
from prefetch_rag.model.room import Room
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.scheduling.events import Steps

NO_ROOM = "left out: it arrived mid-answer and does not fit the window"


@dataclass(frozen=True)
class Joiner:
    encoder: PromptEncoder
    chunks: ChunkCache
    room: Room
    recorder: Recorder

    def join(self, match: Match, fetched: list[Chunk], written: int) -> Steps[Match | None]:
        """Return the match with those chunks that are new and fit, or None if there are none.

        `written` is the number of tokens that the answer has so far.
        """
        joined = []
        for chunk in fetched:
            if not match.holds(chunk.text) and (longer := (yield from self._insert(match, chunk))):
                match = longer
                joined.append(chunk)
        if not joined:
            return None
        yield from self.recorder.joined(joined, written)
        return match

    def _insert(self, match: Match, chunk: Chunk) -> Steps[Match | None]:
        with suppress(ContextWindowError):
            longer, new = match.with_chunk(chunk, self.encoder)
            if self.room.grow(len(longer.prompt.ids)):
                self.chunks.load([new], self.room.why_plain)
                yield from self.recorder.chunk(new.id, new.reason)
                return longer
        yield from self.recorder.chunk(chunk.id, NO_ROOM)
        return None
