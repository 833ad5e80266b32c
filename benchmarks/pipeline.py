"""Every arm runs in this RAG pipeline, which is an LCEL chain with a retriever and a prompt."""

from typing import Any

from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import Runnable, RunnablePassthrough

from benchmarks.task import TEMPLATE
from prefetch_rag.util.files import cache_dir

WORK = cache_dir() / "benchmarks"
TOP_K = 5
CONTEXT_FIRST = ChatPromptTemplate.from_template(TEMPLATE)


def join(documents: list[Document]) -> str:
    return "\n\n".join(document.page_content for document in documents)


def make_chain(retriever: Runnable[str, list[Document]], llm: BaseChatModel) -> Runnable[str, str]:
    inputs: Any = {"context": retriever | join, "question": RunnablePassthrough()}
    chain: Runnable[str, str] = inputs | CONTEXT_FIRST | llm | StrOutputParser()
    return chain
