"""A mapping that drops its least recently used items to stay under a total size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def put(self, key: K, value: V, size: int = 1) -> list[K]:
        """Add an item, unless it alone is too large. Returns the keys that made room."""
        with self._lock:
            self.discard(key)
            if size > self.capacity:
                return []
            self._items[key] = (value, size)
            self._size += size
            dropped = []
            while self._size > self.capacity:
                dropped.append(next(iter(self._items)))
                self.discard(dropped[-1])
            return dropped

    def discard(self, key: K) -> None:
        with self._lock:
            if key in self._items:
                self._size -= self._items.pop(key)[1]

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return [(key, value) for key, (value, _) in self._items.items()]

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._size = 0
