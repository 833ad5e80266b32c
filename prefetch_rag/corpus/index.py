"""The index updates and searches its passages, which Chroma and BM25 hold."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count as count_from
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy

from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.chroma import Collection
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.keywords import Keywords
from prefetch_rag.corpus.manifest import KEYWORDS, MANIFEST, Manifest, read_manifest
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.util.files import write_atomically
from prefetch_rag.util.progress import progress

logger = logging.getLogger(__name__)

T = TypeVar("T")

BATCH = 64
PAGE = 5000
FUSION_DEPTH = 30
# This is small, so that the top hit of either ranking is not outvoted by middling ones.
FUSION_OFFSET = 10
# The embedder reads only the start of a text, and BM25 takes time for every word.
QUERY_CHARACTERS = 4000
_FACTS = ("title", "document_id", "source")


class Index:
    def __init__(self, folder: Path, manifest: Manifest, creates: bool = False) -> None:
        self.manifest = manifest
        self._folder = folder
        self._chroma = Collection(folder, manifest, creates)
        self._keywords: tuple[str, Keywords] | None = None
        self._loading, self._embedding = threading.Lock(), threading.Lock()

    @classmethod
    def open(cls, folder: Path, chroma: str | None = None) -> Self:
        """Open an index that holds something. `chroma` is the URL of a server that has moved."""
        if (manifest := read_manifest(folder)) is None:
            raise PrefetchRagError(f"there is no index in {folder}: run `prefetch-rag index` first")
        manifest.chroma = chroma or manifest.chroma
        if not len(index := cls(folder, manifest)):
            raise PrefetchRagError(f"the index in {folder} is empty")
        return index

    @classmethod
    def create(cls, folder: Path, manifest: Manifest) -> Self:
        """Open an index to change it."""
        return cls(folder, manifest, creates=True).saved()

    def saved(self) -> Self:
        write_atomically(self._folder / MANIFEST, self.manifest.model_dump_json(indent=2).encode())
        return self

    def __len__(self) -> int:
        with self._chroma.reading():
            return int(self._chroma.call("count"))

    @cached_property
    def _embedder(self) -> Any:
        import torch
        from sentence_transformers import SentenceTransformer  # The import takes seconds.

        # It runs on other threads than a model does, and two threads on MPS kill the process.
        device = "cpu" if torch.backends.mps.is_available() else None
        return SentenceTransformer(self.manifest.embedder, device=device)

    def _embed(self, texts: list[str]) -> Any:
        with self._embedding:  # Its tokenizer serves one thread at a time.
            return self._embedder.encode(texts, normalize_embeddings=True, show_progress_bar=False)

    def everything(self) -> Iterator[Passage]:
        for offset in count_from(0, PAGE):
            page = self._chroma.call("get", limit=PAGE, offset=offset)
            yield from _as_passages(page)
            if len(page["ids"]) < PAGE:
                return

    def passages_of(self, document_ids: list[str]) -> set[Passage]:
        selections = ({"document_id": {"$in": list(ids)}} for ids in _batches(document_ids))
        return {
            it for each in selections for it in _as_passages(self._chroma.call("get", where=each))
        }

    def update(self, removed: list[str], added: list[Passage]) -> None:
        with self._chroma.reading() as revision:
            # The keywords are saved last, so they show that the run before this one finished.
            was_finished = Keywords.load(self._folder / KEYWORDS, revision) is not None
        if was_finished and not (removed or added):
            return
        with self._chroma.writing():
            for batch in _batches(removed):
                self._remove(list(batch))
            self._add(added)
            if removed or not was_finished:
                self._chroma.erase_deleted()
        with self._chroma.reading() as revision:
            self._keywords_of(revision).save(self._folder / KEYWORDS, revision)

    def _remove(self, ids: list[str]) -> None:
        """Overwrite these records and then delete them, since Chroma keeps a deleted vector."""
        found = self._chroma.call("get", ids=ids, include=["embeddings"])
        if ids := found["ids"]:
            noise = numpy.random.default_rng().normal(size=found["embeddings"].shape)
            self._chroma.call("update", ids=ids, embeddings=noise, documents=[""] * len(ids))
            self._chroma.call("delete", ids=ids)

    def _keywords_of(self, revision: str) -> Keywords:
        if self._keywords and self._loading.locked():  # The old ones serve in the meantime.
            return self._keywords[1]
        with self._loading:
            if not self._keywords or self._keywords[0] != revision:
                texts = ((each.chunk.id, each.titled_text) for each in self.everything())
                saved = Keywords.load(self._folder / KEYWORDS, revision)
                self._keywords = revision, saved or Keywords.build(texts)
            return self._keywords[1]

    def _add(self, passages: list[Passage]) -> None:
        # A batch is padded to its longest text.
        batches = list(_batches(sorted(passages, key=lambda each: len(each.titled_text))))
        with progress("Embedding", len(batches)) as advance:
            for batch in batches:
                self._chroma.call(
                    "upsert",
                    ids=[each.chunk.id for each in batch],
                    documents=[each.chunk.text for each in batch],
                    metadatas=[{name: getattr(each, name) for name in _FACTS} for each in batch],
                    embeddings=self._embed([each.titled_text for each in batch]),
                )
                advance()

    def search(self, query: str, count: int) -> list[Passage]:
        """Return the best passages. A text that several files hold is returned once."""
        distinct: dict[str, Passage] = {}
        (ids,) = self.rank([query[:QUERY_CHARACTERS]], max(count, FUSION_DEPTH))
        for passage in self.passages(ids):
            distinct.setdefault(passage.titled_text, passage)
        return list(distinct.values())[:count]

    def passages(self, ids: list[str]) -> list[Passage]:
        found = _as_passages(self._chroma.call("get", ids=ids)) if ids else ()
        return sorted(found, key=lambda passage: ids.index(passage.chunk.id))

    def rank(self, queries: list[str], count: int) -> list[list[str]]:
        """Return each query's best ids by meaning and by words, fused by reciprocal rank."""
        if not queries:
            return []
        depth, vectors = max(count, FUSION_DEPTH), self._embed(queries)
        with self._chroma.reading() as revision:
            near = self._chroma.call("query", query_embeddings=vectors, n_results=depth, include=[])
            keywords = self._keywords_of(revision)
        return [
            _fuse(ids, keywords.search(query, depth))[:count]
            for query, ids in zip(queries, near["ids"], strict=True)
        ]


def _as_passages(found: Any) -> Iterator[Passage]:
    for id, text, facts in zip(found["ids"], found["documents"], found["metadatas"], strict=True):
        if text is None:
            logger.warning("record %r has no text, and was skipped", id)
        else:
            yield Passage(Chunk(id, text), *((facts or {}).get(name, "") for name in _FACTS))


def _fuse(*rankings: list[str]) -> list[str]:
    scores: defaultdict[str, float] = defaultdict(float)
    for ranking in rankings:
        for rank, id in enumerate(ranking):
            scores[id] += 1 / (FUSION_OFFSET + rank)
    return sorted(scores, key=lambda id: -scores[id])


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
