"""What a retriever returned lately, for the LLMs that are bound to it."""

import threading
import weakref
from collections.abc import Callable

from prefetch_rag.chunk import Chunk
from prefetch_rag.lru import Lru
from prefetch_rag.openmp import dismiss_team
from prefetch_rag.store.keys import ChunkKey, KeyIndex

# A framework's `batch` retrieves for every question before it answers the first.
RECENT_CHUNKS = 20_000
RECENT_QUERIES = 2_000

Listener = Callable[[list[ChunkKey]], None]


class Retrieved:
    """Holds ids, content keys and queries. Frameworks pass nothing from retriever to LLM."""

    def __init__(self) -> None:
        self._ids: Lru[ChunkKey, str] = Lru(RECENT_CHUNKS)
        self._queries: Lru[str, None] = Lru(RECENT_QUERIES)
        self._index = KeyIndex()
        self._listeners: set[weakref.WeakMethod[Listener]] = set()
        self._lock = threading.Lock()

    def record(self, query: str, chunks: list[Chunk]) -> None:
        dismiss_team()  # this thread has probably just run an embedding model
        keys = [ChunkKey.of(chunk.text) for chunk in chunks]
        with self._lock:
            self._queries.put(query.strip(), None)
            for chunk, key in zip(chunks, keys, strict=True):
                self._index.add(key)
                for dropped in self._ids.put(key, chunk.id):
                    self._index.discard(dropped)
            self._listeners = {reference for reference in self._listeners if reference()}
            listeners = [reference() for reference in self._listeners]
        for listener in filter(None, listeners):
            listener(keys)

    def subscribe(self, method: Listener) -> None:
        with self._lock:
            self._listeners.add(weakref.WeakMethod(method))

    def find(self, text: str) -> dict[tuple[int, ChunkKey], str]:
        """The id of each chunk in a text, by its offset and key."""
        found = self._index.find(text)
        return {(start, key): self._ids.get(key) or key.digest for start, key in found}

    def queries(self) -> list[str]:
        return [query for query, _ in self._queries.items() if query]

    def keys_by_id(self) -> dict[str, list[ChunkKey]]:
        keys: dict[str, list[ChunkKey]] = {}
        for key, id in self._ids.items():
            keys.setdefault(id, []).append(key)
        return keys
