"""`RecentRetrievals` remembers what a retriever returned, for the LLMs that are bound to it."""

import threading
import time
import weakref
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple, Self

from prefetch_rag.chunk import Chunk, well_formed
from prefetch_rag.store.keys import MIN_CHARACTERS, ChunkKey, KeyIndex
from prefetch_rag.util.lru import Lru
from prefetch_rag.util.openmp import release_openmp_threads

# A framework's `batch` retrieves for every question before it answers the first.
RECENT_CHUNKS = 20_000
RECENT_QUERIES = 2_000
RECENT_CHARACTERS = 20_000_000

Listener = Callable[[list[ChunkKey]], None]


class Arrival(NamedTuple):
    """An arrival says from which documents, and when, a chunk was last retrieved."""

    sources: tuple[str, ...] = ()
    at_ns: int = 0


class RecentRetrievals:
    """This passes queries and chunks from a retriever to an LLM, which no framework does."""

    def __init__(self) -> None:
        self._ids: Lru[ChunkKey, list[str]] = Lru(RECENT_CHUNKS)
        self._arrivals: Lru[tuple[str, ChunkKey], Arrival] = Lru(RECENT_CHUNKS)
        self._queries: Lru[ChunkKey, str] = Lru(RECENT_QUERIES)
        self._query_index = KeyIndex()
        self._short_queries: Lru[str, None] = Lru(RECENT_QUERIES)
        self._latest: list[Chunk] = []
        self._results: Lru[str, list[Chunk]] = Lru(RECENT_CHARACTERS)
        self._index = KeyIndex()
        self._listeners: set[weakref.WeakMethod[Listener]] = set()
        self._lock = threading.Lock()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def record(self, query: str, chunks: list[Chunk], began_ns: int | None = None) -> None:
        """Note a retrieval. What was deleted after it began, at `began_ns`, is not stored again."""
        release_openmp_threads()  # this thread has probably just run an embedding model
        with self._lock:
            self._note_query(query := well_formed(query).strip())
            self._latest = [Chunk(it.id, it.text) for it in chunks]
            size = sum(len(chunk.text) for chunk in chunks) + RECENT_CHARACTERS // RECENT_QUERIES
            self._results.put(query, self._latest, size)
            keys = self._note(chunks, began_ns or time.time_ns())
            self._listeners = {reference for reference in self._listeners if reference()}
            listeners = [reference() for reference in self._listeners]
        for listener in filter(None, listeners):
            listener(keys)

    def overhear(self, chunks: list[Chunk]) -> None:
        """Note the results of any pipeline, which may be another tenant's.

        Such a chunk counts only where a prompt holds all of its text, and a text that comes under
        several names keeps none of them.
        """
        with self._lock:
            self._note(list(map(self._undisputed, chunks)), time.time_ns())

    def _undisputed(self, chunk: Chunk) -> Chunk:
        if not (ids := self._ids.get(key := ChunkKey.of(chunk.text))):
            return chunk
        if self.arrival(ids[0], key).sources != chunk.sources:
            return Chunk.of(chunk.text)
        # A document that is ingested again keeps its id, but its chunks do not.
        return chunk if chunk.id in ids else Chunk(key.digest, chunk.text, sources=chunk.sources)

    def discard(self, keys: set[ChunkKey]) -> None:
        with self._lock:
            for key in keys:
                self._ids.discard(key)
                self._index.discard(key)

    def _note(self, chunks: list[Chunk], at_ns: int) -> list[ChunkKey]:
        ids: dict[ChunkKey, list[str]] = {}
        for chunk in chunks:
            ids.setdefault(key := ChunkKey.of(chunk.text), []).append(chunk.id)
            self._arrivals.put((chunk.id, key), Arrival(chunk.sources, at_ns))
        for key in ids:
            self._index.add(key)
            for dropped in self._ids.put(key, ids[key]):
                self._index.discard(dropped)
        return list(ids)

    def _note_query(self, query: str) -> None:
        if len(query) >= MIN_CHARACTERS:
            self._query_index.add(key := ChunkKey.of(query))
            for dropped in self._queries.put(key, query):
                self._query_index.discard(dropped)
        elif query:
            self._short_queries.put(query, None)

    def subscribe(self, method: Listener) -> None:
        with self._lock:
            self._listeners.add(weakref.WeakMethod(method))

    def find(self, text: str) -> dict[tuple[int, ChunkKey], str]:
        """Return the id of each chunk in a text, by its offset and key."""
        found = sorted(self._index.find(text))
        ids = {key: cycle(self._ids.get(key) or [key.digest]) for _, key in found}
        return {(start, key): next(ids[key]) for start, key in found}

    def queries_in(self, text: str) -> list[str]:
        """Return the recent queries that a text holds."""
        found = sorted(self._query_index.find(text))
        short = [query for query, _ in self._short_queries.items() if query in text]
        return [*dict.fromkeys(text[start : start + key.length] for start, key in found), *short]

    def results_of(self, query: str) -> list[Chunk]:
        return self._results.get(query) or []

    def latest(self) -> list[Chunk]:
        return self._latest

    def arrival(self, id: str, key: ChunkKey) -> Arrival:
        return self._arrivals.get((id, key)) or Arrival()

    def keys_under(self, ids: set[str]) -> set[ChunkKey]:
        """Return the texts that came under these ids of chunks or of documents."""
        return {
            key
            for key, own in self._ids.items()
            if any(ids.intersection([id, *self.arrival(id, key).sources]) for id in own)
        }
