"""A RetrieverQueryEngine over LlamaIndex's Chroma store, with the real small model."""

import pytest
from llama_index.core.llms import ChatMessage
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.query_engine import RetrieverQueryEngine

from llama_index_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import PrefetchConfig, PrefetchRagError, collect_reports
from tests.helpers import SMALL_MODEL, is_mostly_reused
from tests.tiny import A, Steps, stock_text, tiny_model, tiny_tokenizer

QUESTION = "What was Verrin Tidal Power's total revenue in 2024?"


@pytest.fixture
def inner(llama_index):
    return llama_index.as_retriever(similarity_top_k=3)


async def test_whole_streamed_and_async_answers_agree_and_reuse_the_nodes(inner, nodes, real_llm):
    retriever = AsyncPrefetchRetriever(retriever=inner)
    llm = PredictivePrefetchLLM(
        model=SMALL_MODEL, retriever=retriever, store=real_llm.store, max_new_tokens=32
    )
    assert llm.prebuild(nodes).already_stored == len(nodes)  # by the LangChain class
    whole = RetrieverQueryEngine.from_args(retriever, llm=llm)
    streaming = RetrieverQueryEngine.from_args(retriever, llm=llm, streaming=True)

    with collect_reports() as reports:
        response = whole.query(QUESTION)
        pieces = list(streaming.query(QUESTION).response_gen)
        assert str(await whole.aquery(QUESTION)) == str(response)
        stream = await streaming.aquery(QUESTION)
        assert [piece async for piece in stream.async_response_gen()] == pieces
    assert "847" in str(response)
    assert "".join(pieces) == str(response)
    assert response.source_nodes == inner.retrieve(QUESTION)
    assert len(reports) == 4
    for report in reports:
        hit = [chunk.id for chunk in report.chunks if chunk.hit]
        assert hit[:3] == [node.node_id for node in response.source_nodes]
    assert is_mostly_reused(reports[-1])


async def test_every_kind_of_call_gives_the_stock_answer_and_a_report(make_llm):
    model, messages = tiny_model(), [ChatMessage(role="user", content=A)]
    llm = make_llm(model, kind=PredictivePrefetchLLM)
    completions = [
        llm.complete(A),
        llm.complete(f"<|user|>{A}<|end|><|assistant|>", formatted=True),
        await llm.acomplete(A),
        list(llm.stream_complete(A))[-1],
        [each async for each in await llm.astream_complete(A)][-1],
    ]
    chats = [
        llm.chat(messages),
        await llm.achat(messages),
        list(llm.stream_chat(messages))[-1],
        [each async for each in await llm.astream_chat(messages)][-1],
    ]
    texts = {each.text for each in completions} | {each.message.content for each in chats}
    assert texts == {stock_text(model, tiny_tokenizer(), A, 12)}
    for response in completions + chats:
        assert response.additional_kwargs["prefetch_rag"]["output_tokens"] == 12


def test_the_retrievers_postprocessors_guard_fetches_mid_answer(make_llm, inner):
    class Censor(BaseNodePostprocessor):
        def _postprocess_nodes(self, nodes, query_bundle=None):
            return [node for node in nodes if node.node_id != "tidal-annual-results"]

    def fetched(*postprocessors):
        retriever = AsyncPrefetchRetriever(retriever=inner, node_postprocessors=postprocessors)
        config = PrefetchConfig(entropy_threshold=0, max_retrievals=1, timeout_s=30)
        llm = make_llm(kind=PredictivePrefetchLLM, retriever=retriever, prefetch=config)
        return llm.complete(QUESTION).additional_kwargs["prefetch_rag"]["retrievals"][0][
            "chunk_ids"
        ]

    assert set(fetched()) - set(fetched(Censor())) == {"tidal-annual-results"}


def test_an_error_is_not_turned_into_an_empty_response(make_llm, inner):
    def fail(_):
        raise ValueError("bad shapes")

    model = tiny_model()
    steps = Steps(model)
    llm = make_llm(model, kind=PredictivePrefetchLLM)
    steps.start(fail)
    with pytest.raises(PrefetchRagError, match="bad shapes"):
        RetrieverQueryEngine.from_args(inner, llm=llm).query(QUESTION)
