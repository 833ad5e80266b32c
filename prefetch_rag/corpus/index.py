"""An index folder: embedded Chroma, BM25, a KV store, and a manifest that names their models."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import chromadb
from chromadb.config import Settings as ChromaSettings

from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.keywords import Keywords
from prefetch_rag.corpus.manifest import CHROMA, KEYWORDS, MANIFEST, Manifest, read_manifest
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.files import make_private_dir, write_atomically
from prefetch_rag.progress import progress

T = TypeVar("T")

BATCH = 64
FUSION_DEPTH = 30
# Small, so that the top hit of either ranking is not outvoted by middling ones.
FUSION_OFFSET = 10


class Index:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        self._folder = folder
        make_private_dir(folder / CHROMA)
        client = chromadb.PersistentClient(
            folder / CHROMA, ChromaSettings(anonymized_telemetry=False)
        )
        self._collection = client.get_or_create_collection(
            "chunks", configuration={"hnsw": {"space": "cosine"}}, embedding_function=None
        )

    @classmethod
    def open(cls, folder: Path) -> Self:
        if (manifest := read_manifest(folder)) is None:
            raise PrefetchRagError(f"there is no index in {folder}: run `prefetch-rag index` first")
        return cls(folder, manifest)

    @classmethod
    def create(cls, folder: Path, model: str) -> Self:
        """Open an index to add to it, and make `model` the one that answers from it."""
        manifest = read_manifest(folder) or Manifest(model=model)
        manifest.model = model
        make_private_dir(folder)
        write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=2).encode())
        return cls(folder, manifest)

    @cached_property
    def _embedder(self) -> Any:
        from sentence_transformers import SentenceTransformer  # takes seconds to import

        return SentenceTransformer(self.manifest.embedder)

    def _embed(self, texts: list[str]) -> Any:
        return self._embedder.encode(texts, normalize_embeddings=True, show_progress_bar=False)

    def passages_of(self, document_ids: list[str]) -> set[Passage]:
        passages: set[Passage] = set()
        for ids in _batches(document_ids):
            passages.update(self._get(where={"document_id": {"$in": list(ids)}}))
        return passages

    def update(self, removed: list[str], added: list[Passage]) -> None:
        if removed or added:
            # First, so that a killed run leaves no keywords rather than old ones.
            shutil.rmtree(self._folder / KEYWORDS, ignore_errors=True)
        for batch in _batches(removed):
            self._collection.delete(list(batch))
        self._add(added)
        if not Keywords.load(self._folder / KEYWORDS):
            Keywords.build(self._texts()).save(self._folder / KEYWORDS)

    def _texts(self) -> Iterator[tuple[str, str]]:
        for ids in _batches(self._collection.get(include=[])["ids"]):
            for passage in self._get(ids=list(ids)):
                yield passage.chunk.id, passage.titled_text

    def _get(self, **selection: Any) -> list[Passage]:
        found: Any = self._collection.get(**selection)
        rows = zip(found["ids"], found["documents"], found["metadatas"], strict=True)
        return [Passage(Chunk(id, text), it["title"], it["document_id"]) for id, text, it in rows]

    @cached_property
    def _keywords(self) -> Keywords:
        return Keywords.load(self._folder / KEYWORDS) or Keywords.build(self._texts())

    def _add(self, passages: list[Passage]) -> None:
        if not passages:
            return
        # A batch is padded to its longest text.
        batches = list(_batches(sorted(passages, key=lambda each: len(each.titled_text))))
        with progress("Embedding", len(batches)) as advance:
            for batch in batches:
                self._collection.upsert(
                    ids=[each.chunk.id for each in batch],
                    documents=[each.chunk.text for each in batch],
                    metadatas=[{"title": p.title, "document_id": p.document_id} for p in batch],
                    embeddings=self._embed([each.titled_text for each in batch]),
                )
                advance()

    def search(self, query: str, count: int) -> list[Passage]:
        return self.passages(self.rank([query], count)[0])

    def passages(self, ids: list[str]) -> list[Passage]:
        found = self._get(ids=ids) if ids else []
        return sorted(found, key=lambda passage: ids.index(passage.chunk.id))

    def rank(self, queries: list[str], count: int) -> list[list[str]]:
        """For each query, the best ids by meaning and by words, fused by reciprocal rank."""
        if not (queries and (depth := min(max(count, FUSION_DEPTH), self._collection.count()))):
            return [[] for _ in queries]
        by_meaning = self._collection.query(self._embed(queries), n_results=depth, include=[])
        return [
            _fuse(ids, self._keywords.search(query, depth))[:count]
            for query, ids in zip(queries, by_meaning["ids"], strict=True)
        ]


def _fuse(*rankings: list[str]) -> list[str]:
    scores: defaultdict[str, float] = defaultdict(float)
    for ranking in rankings:
        for rank, id in enumerate(ranking):
            scores[id] += 1 / (FUSION_OFFSET + rank)
    return sorted(scores, key=lambda id: -scores[id])


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
