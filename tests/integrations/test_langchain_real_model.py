"""An LCEL chain over langchain-chroma, with the real small model."""

import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough

from benchmarks.pipeline import CONTEXT_FIRST, join
from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchRagError, collect_reports
from tests.helpers import is_mostly_reused

QUESTION = "What was Verrin Tidal Power's total revenue in 2024?"
QUESTION_FIRST = ChatPromptTemplate.from_template(
    "Answer from the context.\nQuestion: {question}\nContext: {context}\nAnswer:"
)
IN_SYSTEM = ChatPromptTemplate(
    [("system", "Answer from this:\n\n{context}"), ("user", "{question}")]
)


@pytest.fixture
def retriever(chroma):
    return AsyncPrefetchRetriever(retriever=chroma.as_retriever(search_kwargs={"k": 3}))


def chain_of(retriever, llm, prompt=CONTEXT_FIRST):
    inputs = {"context": retriever | join, "question": RunnablePassthrough()}
    return inputs | prompt | llm.with_retriever(retriever)


async def test_the_retriever_returns_its_results_untouched(retriever):
    expected = retriever.retriever.invoke(QUESTION)
    assert retriever.invoke(QUESTION) == await retriever.ainvoke(QUESTION) == expected
    assert retriever.invoke(QUESTION, k=1) == expected[:1]


async def test_whole_streamed_and_async_answers_agree(retriever, real_llm):
    chain = chain_of(retriever, real_llm) | StrOutputParser()
    with collect_reports() as reports:
        whole = chain.invoke(QUESTION)
        pieces = list(chain.stream(QUESTION))
        assert await chain.ainvoke(QUESTION) == whole
        assert [piece async for piece in chain.astream(QUESTION)] == pieces
    assert "$847M" in whole
    assert len(pieces) > 5
    assert "".join(pieces) == whole
    assert len(reports) == 4


@pytest.mark.parametrize("prompt", [CONTEXT_FIRST, QUESTION_FIRST, IN_SYSTEM])
def test_one_build_serves_any_prompt(retriever, real_llm, prompt):
    with collect_reports() as reports:
        message = chain_of(retriever, real_llm, prompt).invoke(QUESTION)
    (report,) = reports
    ids = [document.id for document in retriever.invoke(QUESTION)]
    assert [(chunk.id, chunk.hit) for chunk in report.chunks[:3]] == [(id, True) for id in ids]
    assert is_mostly_reused(report)
    assert 0 < report.ttft_s < report.total_s
    assert message.response_metadata["prefetch_rag"] == report.model_dump()
    assert message.usage_metadata["input_token_details"]["cache_read"] == report.reused_tokens


def test_what_the_model_cannot_take_is_refused(make_llm):
    image = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    with pytest.raises(PrefetchRagError, match="only text, not image"):
        make_llm().invoke([("user", [image])])
    with pytest.raises(PrefetchRagError, match="unknown argument temprature"):
        make_llm().invoke("Hello", temprature=1)
