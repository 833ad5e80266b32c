"""The RAG pipeline that every arm runs in: Chroma, a prompt, and an LCEL chain."""

from pathlib import Path
from typing import Any

from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import Runnable, RunnablePassthrough
from langchain_huggingface import HuggingFaceEmbeddings

from benchmarks.data import read_corpus
from prefetch_rag.chunk import content_hash
from prefetch_rag.corpus.manifest import EMBEDDER
from prefetch_rag.files import cache_dir

WORK = cache_dir() / "benchmarks"
TOP_K = 5
CONTEXT_FIRST = ChatPromptTemplate.from_template(
    "Answer the question based only on the following context:\n\n{context}\n\nQuestion: {question}"
)
_BATCH = 1000


def open_chroma(data: Path) -> Chroma:
    """The corpus in embedded Chroma, kept between runs."""
    corpus = read_corpus(data)
    name = content_hash("".join(f"{each.id}{each.page_content}" for each in corpus))
    embeddings = HuggingFaceEmbeddings(model_name=EMBEDDER)
    chroma = Chroma(name, embeddings, persist_directory=str(WORK / "chroma"))
    indexed = set(chroma.get(include=[])["ids"])
    missing = [each for each in corpus if each.id not in indexed]
    for start in range(0, len(missing), _BATCH):
        chroma.add_documents(missing[start : start + _BATCH])
    return chroma


def join(documents: list[Document]) -> str:
    return "\n\n".join(document.page_content for document in documents)


def make_chain(retriever: Runnable[str, list[Document]], llm: BaseChatModel) -> Runnable[str, str]:
    inputs: Any = {"context": retriever | join, "question": RunnablePassthrough()}
    chain: Runnable[str, str] = inputs | CONTEXT_FIRST | llm | StrOutputParser()
    return chain
