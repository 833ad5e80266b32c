"""`Lru` is a thread-safe cache that drops its least recently used items to stay under a size."""

import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import Cache, LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._cache: LRUCache[K, tuple[V, int]] = LRUCache(capacity, getsizeof=itemgetter(1))
        self._lock = threading.RLock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if item := self._cache.pop(key, None):
                self._cache[key] = item  # cachetools lists its keys in the order of insertion
            return item[0] if item else None

    def put(self, key: K, value: V, size: int = 1) -> list[K]:
        """Add an item, unless it alone is too large. Return the keys that made room."""
        with self._lock:
            self.discard(key)
            dropped: list[K] = []
            if size <= self.capacity:
                while self._cache.currsize + size > self.capacity:
                    dropped.append(self._cache.popitem()[0])
                self._cache[key] = value, size
            return dropped

    def discard(self, key: K) -> None:
        with self._lock:
            self._cache.pop(key, None)

    def items(self) -> list[tuple[K, V]]:
        """List the items from the least recently used on, without counting that as a use."""
        with self._lock:
            return [(key, Cache.__getitem__(self._cache, key)[0]) for key in self._cache]

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()
