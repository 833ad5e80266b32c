"""Each source that `prebuild` is given gets a name, so that `prune` can tell it from others."""

import threading
import uuid
import weakref
from pathlib import Path
from typing import Any

from prefetch_rag.plugin.collection import is_collection
from prefetch_rag.store.origins import LIST, Origin

_passing: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def origin_of(holder: Any, contents: Any) -> Origin:
    """Name a vector store, an index or a collection. A list is its own `contents`.

    A wrapper around a retriever has the name of that retriever.
    """
    if is_collection(contents) and hasattr(contents, "_client"):  # a proxy may not show it
        if place := _place_of(contents):
            return Origin(
                "lasting", f"{place} {contents.tenant} {contents.database} {contents.name}"
            )
        return _passing_origin(contents, str(contents.id))
    is_list = holder is contents and not is_collection(contents)
    return LIST if is_list else _passing_origin(getattr(holder, "retriever", holder))


def living_origins() -> list[Origin]:
    """Return the sources in memory that this process has named and still holds."""
    with _lock:
        return [Origin("passing", name) for name in _passing]


def _passing_origin(holder: Any, name: str | None = None) -> Origin:
    with _lock:
        known = (name for name, each in _passing.items() if each is holder)
        name = name or next(known, None) or uuid.uuid4().hex
        _passing.setdefault(name, holder)
    return Origin("passing", name)


def _place_of(collection: Any) -> str | None:
    """Return a Chroma collection's server or folder. Its id changes when it is made anew."""
    settings = collection._client.get_settings()
    if settings.chroma_server_host:
        return f"{settings.chroma_server_host}:{settings.chroma_server_http_port}"
    return str(Path(settings.persist_directory).resolve()) if settings.is_persistent else None
