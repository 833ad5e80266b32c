"""What a retriever returned lately, for the LLMs that are bound to it."""

import threading
import weakref
from collections.abc import Callable
from itertools import cycle
from typing import Self

from prefetch_rag.chunk import Chunk
from prefetch_rag.store.keys import ChunkKey, KeyIndex
from prefetch_rag.util.lru import Lru
from prefetch_rag.util.openmp import release_openmp_threads

# A framework's `batch` retrieves for every question before it answers the first.
RECENT_CHUNKS = 20_000
RECENT_QUERIES = 2_000
RECENT_CHARACTERS = 20_000_000

Listener = Callable[[list[ChunkKey]], None]


class RecentRetrievals:
    """Frameworks pass nothing from a retriever to an LLM, so this does."""

    def __init__(self) -> None:
        self._ids: Lru[ChunkKey, list[str]] = Lru(RECENT_CHUNKS)
        self._sources: Lru[tuple[str, ChunkKey], tuple[str, ...]] = Lru(RECENT_CHUNKS)
        self._queries: Lru[str, None] = Lru(RECENT_QUERIES)
        self._results: Lru[str, list[Chunk]] = Lru(RECENT_CHARACTERS)
        self._index = KeyIndex()
        self._listeners: set[weakref.WeakMethod[Listener]] = set()
        self._lock = threading.Lock()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def record(self, query: str, chunks: list[Chunk]) -> None:
        release_openmp_threads()  # this thread has probably just run an embedding model
        with self._lock:
            self._queries.put(query.strip(), None)
            size = sum(len(chunk.text) for chunk in chunks) + RECENT_CHARACTERS // RECENT_QUERIES
            self._results.put(query.strip(), [Chunk(it.id, it.text) for it in chunks], size)
            keys = self._note(chunks)
            self._listeners = {reference for reference in self._listeners if reference()}
            listeners = [reference() for reference in self._listeners]
        for listener in filter(None, listeners):
            listener(keys)

    def overhear(self, chunks: list[Chunk]) -> None:
        """Of any pipeline, so perhaps another tenant's. Such a chunk counts only where a prompt
        holds all of its text, and a text that comes under several names keeps none of them."""
        with self._lock:
            self._note(list(map(self._undisputed, chunks)))

    def _undisputed(self, chunk: Chunk) -> Chunk:
        if not (ids := self._ids.get(key := ChunkKey.of(chunk.text))):
            return chunk
        if self.sources_of(ids[0], key) != chunk.sources:
            return Chunk.of(chunk.text)
        # A document that is ingested again keeps its id, but its chunks do not.
        return chunk if chunk.id in ids else Chunk(key.digest, chunk.text, sources=chunk.sources)

    def discard(self, keys: set[ChunkKey]) -> None:
        with self._lock:
            for key in keys:
                self._ids.discard(key)
                self._index.discard(key)

    def _note(self, chunks: list[Chunk]) -> list[ChunkKey]:
        ids: dict[ChunkKey, list[str]] = {}
        for chunk in chunks:
            ids.setdefault(key := ChunkKey.of(chunk.text), []).append(chunk.id)
            self._sources.put((chunk.id, key), chunk.sources)
        for key in ids:
            self._index.add(key)
            for dropped in self._ids.put(key, ids[key]):
                self._index.discard(dropped)
        return list(ids)

    def subscribe(self, method: Listener) -> None:
        with self._lock:
            self._listeners.add(weakref.WeakMethod(method))

    def find(self, text: str) -> dict[tuple[int, ChunkKey], str]:
        """The id of each chunk in a text, by its offset and key."""
        found = sorted(self._index.find(text))
        ids = {key: cycle(self._ids.get(key) or [key.digest]) for _, key in found}
        return {(start, key): next(ids[key]) for start, key in found}

    def queries(self) -> list[str]:
        return [query for query, _ in self._queries.items() if query]

    def results_for(self, text: str) -> list[Chunk]:
        """Of the longest query that a text holds."""
        asked = (each for each in self._results.items() if each[0] in text)
        return max(asked, key=lambda each: len(each[0]), default=("", []))[1]

    def latest(self) -> list[Chunk]:
        return [chunk for _, chunks in self._results.items()[-1:] for chunk in chunks]

    def sources_of(self, id: str, key: ChunkKey) -> tuple[str, ...]:
        return self._sources.get((id, key)) or ()

    def keys_under(self, ids: set[str]) -> set[ChunkKey]:
        """Those of chunks, or of their source documents."""
        return {
            key
            for key, own in self._ids.items()
            if any(ids.intersection([id, *self.sources_of(id, key)]) for id in own)
        }
