"""An index keeps its passages in a Chroma collection, which is embedded or on a server."""

import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import chromadb
from chromadb.config import Settings
from filelock import FileLock, Timeout

from prefetch_rag.corpus.erasing import erase_deleted
from prefetch_rag.corpus.manifest import CHROMA, Manifest
from prefetch_rag.errors import PrefetchRagError, UnreachableError, describe
from prefetch_rag.util.files import make_private_dir
from prefetch_rag.util.threads import HungCalls
from prefetch_rag.util.urls import without_secrets

T = TypeVar("T")

# Chroma's own client would wait for ever.
SERVER_TIMEOUT_S = 30.0
WRITER_PATIENCE_S = 5.0
# Chroma saves its vectors, and empties its log of writes, after this many writes.
USUAL_SYNC, LEAST_SYNC = 1000, 2


class Collection:
    """This wraps Chroma. Its revision changes around each update, so other processes notice."""

    def __init__(self, folder: Path, manifest: Manifest, creates: bool) -> None:
        self._folder = folder / CHROMA
        self._url, self._name = manifest.chroma, manifest.collection
        self._hung_calls = HungCalls()
        self._lock = FileLock(self._folder / ".writing")
        if self._url and urlsplit(self._url).scheme not in ("http", "https"):
            raise PrefetchRagError(f"a Chroma server's URL begins with http, unlike {self._url}")
        if not self._url:
            make_private_dir(self._folder)
        with self._alone():
            self._connect(creates or not self._url)

    def _connect(self, creates: bool) -> None:
        settings = Settings(anonymized_telemetry=False)
        self._client: Any
        if self._url:
            self._client = self._ask(partial(chromadb.HttpClient, self._url, settings=settings))
        else:
            self._client = chromadb.PersistentClient(self._folder, settings)
            # Clients on one folder share their state until the last is closed.
            self._close = weakref.finalize(self, self._client.close)
        opening = self._client.get_collection
        if creates:
            cosine = {"hnsw": {"space": "cosine"}}
            opening = partial(self._client.get_or_create_collection, configuration=cosine)
        self._collection = self._ask(partial(opening, self._name, embedding_function=None))
        self._revision = _revision_of(self._collection)

    def call(self, method: str, **arguments: Any) -> Any:
        with self._alone():
            return self._ask(partial(getattr(self._collection, method), **arguments))

    @contextmanager
    def reading(self) -> Iterator[str]:
        """Hold the collection still, and yield its revision."""
        with self._alone():
            fresh = partial(self._client.get_collection, self._name, embedding_function=None)
            revision = _revision_of(self._ask(fresh))
            if revision != self._revision and not self._url:  # The vectors in memory are stale.
                self._close()
                self._connect(creates=False)
            yield revision

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._alone():
            self._revise()
            yield
            self._revise()

    def erase_deleted(self) -> None:
        """Leave nothing of a deleted record in an embedded Chroma's files."""
        if self._url:
            return
        with self._alone():
            self.call("modify", configuration={"hnsw": {"sync_threshold": LEAST_SYNC}})
            self._close()  # The threshold is read when the collection is opened.
            self._connect(creates=False)
            self.call("delete", ids=[uuid.uuid4().hex for _ in range(LEAST_SYNC)])
            self.call("modify", configuration={"hnsw": {"sync_threshold": USUAL_SYNC}})
            self._close()
            try:
                erase_deleted(self._folder)
            finally:
                self._connect(creates=False)

    def _revise(self) -> None:
        self._revision = uuid.uuid4().hex
        self.call("modify", metadata={"revision": self._revision})

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other processes out, since an embedded Chroma is not safe across them."""
        if self._url:
            yield
            return
        try:
            held = self._lock.acquire(WRITER_PATIENCE_S, poll_interval=0.005)
        except Timeout:
            raise UnreachableError(f"another process is writing to {self._folder}") from None
        with held:
            yield

    def _ask(self, work: Callable[[], T]) -> T:
        if not self._url:
            return work()
        try:
            return self._hung_calls.call(work, SERVER_TIMEOUT_S)
        except Exception as error:
            cause = f"the Chroma server at {self._url} failed: {describe(error)}"
            raise UnreachableError(without_secrets(cause)) from error


def _revision_of(collection: Any) -> str:
    return str((collection.metadata or {}).get("revision", ""))
