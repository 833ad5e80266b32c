"""An index folder: embedded Chroma, a KV store, and a manifest that names their models."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import chromadb
from chromadb.config import Settings as ChromaSettings

from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.manifest import CHROMA, MANIFEST, Manifest, read_manifest
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.files import make_private_dir, write_atomically
from prefetch_rag.progress import progress

T = TypeVar("T")

BATCH = 64


class Index:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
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
            where: Any = {"document_id": {"$in": list(ids)}}
            found = self._collection.get(where=where)
            passages.update(_passages(found["ids"], found["documents"], found["metadatas"]))
        return passages

    def remove(self, ids: list[str]) -> None:
        for batch in _batches(ids):
            self._collection.delete(list(batch))

    def add(self, passages: list[Passage]) -> None:
        if not passages:
            return
        batches = list(_batches(passages))
        with progress("Embedding", len(batches)) as advance:
            for batch in batches:
                self._collection.upsert(
                    ids=[each.chunk.id for each in batch],
                    documents=[each.chunk.text for each in batch],
                    metadatas=[{"title": p.title, "document_id": p.document_id} for p in batch],
                    embeddings=self._embed([f"{p.title}\n{p.chunk.text}" for p in batch]),
                )
                advance()

    def search(self, query: str, count: int) -> list[Passage]:
        count = min(count, self._collection.count())
        if not count:
            return []
        found: Any = self._collection.query(self._embed([query]), n_results=count)
        return _passages(found["ids"][0], found["documents"][0], found["metadatas"][0])


def _passages(ids: list[str], texts: Any, metadatas: Any) -> list[Passage]:
    return [
        Passage(Chunk(id, text), metadata["title"], metadata["document_id"])
        for id, text, metadata in zip(ids, texts, metadatas, strict=True)
    ]


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
