"""LLMs that have no `AsyncPrefetchRetriever` are told what any retriever returned."""

import threading
import weakref
from collections.abc import Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.fetch import IS_FETCHING
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.util.openmp import release_openmp_threads

_listeners: weakref.WeakSet[RecentRetrievals] = weakref.WeakSet()
_lock = threading.Lock()


def listen(retrieved: RecentRetrievals) -> None:
    with _lock:
        _listeners.add(retrieved)


def is_heard() -> bool:
    """Say whether a retrieval in this context is of use to any LLM."""
    return bool(_listeners) and not IS_FETCHING.get()


def overhear(chunks: Iterable[Chunk]) -> None:
    """Note what a retriever returned. Only a chunk that then stands in a prompt is stored."""
    with _lock:
        listeners = list(_listeners)
    found = list(chunks)
    release_openmp_threads()  # this thread has probably just run an embedding model
    for listener in listeners:
        listener.overhear(found)
