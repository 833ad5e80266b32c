"""A corpus in embedded Chroma, kept between runs."""

from functools import cache
from pathlib import Path

from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_huggingface import HuggingFaceEmbeddings

from benchmarks.data import read_corpus
from benchmarks.pipeline import WORK
from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.manifest import EMBEDDER

_BATCH = 1000


def open_chroma(data: Path) -> Chroma:
    return chroma_of(read_corpus(data))


@cache
def _embeddings() -> HuggingFaceEmbeddings:
    return HuggingFaceEmbeddings(model_name=EMBEDDER)


def chroma_of(corpus: list[Document]) -> Chroma:
    name = content_hash("".join(f"{each.id}{each.page_content}" for each in corpus))
    chroma = Chroma(name, _embeddings(), persist_directory=str(WORK / "chroma"))
    indexed = set(chroma.get(include=[])["ids"])
    missing = [each for each in corpus if each.id not in indexed]
    for start in range(0, len(missing), _BATCH):
        chroma.add_documents(missing[start : start + _BATCH])
    return chroma
