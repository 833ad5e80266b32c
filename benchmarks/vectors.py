"""The benchmarks search a corpus in embedded Chroma, which is kept between runs."""

from functools import cache
from pathlib import Path
from typing import Any

from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_huggingface import HuggingFaceEmbeddings

from benchmarks.data import read_corpus
from benchmarks.pipeline import WORK
from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.corpus.manifest import EMBEDDER

_BATCH = 1000


def open_chroma(data: Path) -> Chroma:
    return chroma_of(read_corpus(data))


class BatchSearch:
    """This searches a question set's corpus for many queries at once, and remembers the results."""

    def __init__(self, data: Path) -> None:
        self._collection = open_chroma(data)._collection
        self._found: dict[tuple[str, int], list[Chunk]] = {}

    def __call__(self, queries: list[str], k: int) -> list[list[Chunk]]:
        new = [it for it in dict.fromkeys(queries) if (it, k) not in self._found]
        for start in range(0, len(new), _BATCH):
            vectors: Any = _embeddings().embed_documents(own := new[start : start + _BATCH])
            found = self._collection.query(vectors, n_results=k, include=["documents"])
            for query, ids, texts in zip(own, found["ids"], found["documents"] or [], strict=True):
                self._found[query, k] = list(map(Chunk.of, texts, ids))
        return [self._found[query, k] for query in queries]


@cache
def _embeddings() -> HuggingFaceEmbeddings:
    return HuggingFaceEmbeddings(model_name=EMBEDDER)


def chroma_of(corpus: list[Document]) -> Chroma:
    name = content_hash("".join(f"{it.id}{it.page_content}{it.metadata or ''}" for it in corpus))
    chroma = Chroma(name, _embeddings(), persist_directory=str(WORK / "chroma"))
    indexed = set(chroma.get(include=[])["ids"])
    missing = [each for each in corpus if each.id not in indexed]
    for start in range(0, len(missing), _BATCH):
        chroma.add_documents(missing[start : start + _BATCH])
    return chroma
