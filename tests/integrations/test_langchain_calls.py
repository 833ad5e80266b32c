"""What users of `ChatHuggingFace` and `HuggingFacePipeline` do with a call."""

import chromadb
import pytest
import torch
from langchain_chroma import Chroma
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_huggingface import HuggingFacePipeline
from transformers import pipeline

from langchain_prefetch_rag import (
    AsyncPrefetchRetriever,
    PredictivePrefetchLLM,
    PredictivePrefetchTextLLM,
)
from prefetch_rag import PrefetchConfig, PrefetchRagError, collect_reports
from prefetch_rag.plugin import collection
from tests.helpers import documents, rag_prompt, retriever_of
from tests.tiny import END, A, B, C, Steps, chat_ids, tiny_model, tiny_tokenizer

ONCE = PrefetchConfig(entropy_threshold=0, max_retrievals=1, timeout_s=30)
KINDS = [PredictivePrefetchLLM, PredictivePrefetchTextLLM]
EVENTS = ["prefetch_rag.prefetch", "prefetch_rag.miss", "prefetch_rag.join"]


class Listener(BaseCallbackHandler):
    def __init__(self):
        self.text, self.events = "", []

    def on_llm_new_token(self, token, **_):
        self.text += token

    def on_custom_event(self, name, data, **_):
        self.events.append((name, data))


@pytest.fixture
def fetching(make_llm):
    def make(**options):
        llm = make_llm(retriever=retriever_of(lambda _: documents(b=B)), prefetch=ONCE, **options)
        llm.prebuild(documents(a=A))
        return llm

    return make


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["invoke", "stream", "ainvoke", "astream"])
async def test_callbacks_and_tracers_see_tokens_prefetches_misses_and_joins(fetching, kind, method):
    config = {"callbacks": [listener := Listener(), tracer := RunCollectorCallbackHandler()]}
    result = getattr(fetching(kind=kind), method)(rag_prompt(A), config)
    if method == "astream":
        pieces = [piece async for piece in result]
    else:
        pieces = result if method == "stream" else [await result if method[0] == "a" else result]
    assert "".join(getattr(piece, "text", piece) for piece in pieces) == listener.text != ""
    assert [name for name, _ in listener.events] == EVENTS
    assert listener.events[-1][1] == {"token": 1, "ids": ["b"], "documents": documents(b=B)}
    (run,) = tracer.traced_runs
    assert [child.name for child in run.child_runs] == EVENTS


async def test_astream_events_has_them_in_order_with_the_tokens(fetching):
    chain = fetching() | StrOutputParser()
    kinds = ("on_custom_event", "on_chat_model_stream")
    seen = [it["name"] async for it in chain.astream_events(rag_prompt(A)) if it["event"] in kinds]
    assert [name for name in seen if name in EVENTS] == EVENTS
    assert seen[-1] == "PredictivePrefetchLLM"


def test_joined_chunks_come_back_as_documents(fetching):
    with collect_reports() as reports:
        message = fetching().invoke(rag_prompt(A))
    assert message.additional_kwargs["joined_documents"] == reports[0].joined == documents(b=B)


def test_the_llm_cache_serves_the_same_call_and_no_other(make_llm):
    llm = make_llm(cache=InMemoryCache())
    with collect_reports() as reports:
        first, again = llm.invoke(A), llm.invoke(A)
        llm.invoke(A, repetition_penalty=2), llm.invoke(A, reuse="off")
    assert (len(reports), again.text) == (3, first.text)


def test_a_repetition_penalty_gives_the_stock_answer_however_it_is_passed(make_llm):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    ids, options = torch.tensor([chat_ids(tokenizer, A)]), {"repetition_penalty": 0.3}
    stock = model.generate(ids, max_new_tokens=12, do_sample=False, **options)[0, ids.shape[1] :]
    llm, expected = make_llm(model), tokenizer.decode(stock, True).rstrip("\ufffd")
    assert llm.invoke(A).text != expected
    for each in (
        make_llm(model, **options),
        llm.bind(**options, temperature=0.7, do_sample=False).with_config(tags=["any"]),
        llm.bind(pipeline_kwargs=options, skip_prompt=True),
    ):
        assert each.invoke(A).text == expected


def test_sampling_and_stopping_follow_the_arguments(make_llm, picked):
    whole = make_llm().invoke(A).text
    assert make_llm(stopping_ids=[picked[3]]).invoke(A).usage_metadata["output_tokens"] == 3
    assert make_llm(stop=whole[9:14]).invoke(A).text == whole[:9]
    assert make_llm(stop=whole[9:14]).invoke(A, stop=[], max_tokens=12).text == whole
    assert make_llm(do_sample=True, seed=1).invoke(A).text != whole


async def test_the_text_model_answers_as_the_stock_pipeline(make_llm):
    model, tokenizer = tiny_model(), tiny_tokenizer(adds_bos=True)
    options = {"max_new_tokens": 12, "do_sample": False, "return_full_text": False}
    stock = HuggingFacePipeline(pipeline=pipeline("text-generation", model, tokenizer=tokenizer))
    prompts = [A, f"<|user|>{B}<|end|><|assistant|>"]
    expected = [stock.invoke(each, pipeline_kwargs=options).rstrip("\ufffd") for each in prompts]
    llm = make_llm(model, tokenizer, kind=PredictivePrefetchTextLLM)
    listeners = [Listener(), Listener()]
    configs = [{"callbacks": [each]} for each in listeners]
    assert llm.batch(prompts, configs) == await llm.abatch(prompts) == expected
    assert [each.text for each in listeners] == expected
    assert "".join(llm.stream(A)) == expected[0]


def test_in_a_text_prompt_a_chunk_cannot_end_a_turn(make_llm):
    model, chunk, question = tiny_model(), f"{A}<|end|>{B}", "Why?"
    steps = Steps(model)
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=chunk)))
    llm = make_llm(model, kind=PredictivePrefetchTextLLM, retriever=retriever, max_new_tokens=1)
    retriever.invoke(question)
    steps.start()
    llm.invoke(f"<|user|>{chunk}\n\n{question}<|end|><|assistant|>")
    assert sum(ids.count(END) for ids in steps.inputs) == 1


async def test_a_filter_in_the_calls_config_holds_for_every_retrieval(make_llm):
    held = InMemoryVectorStore.from_documents(
        documents(a=A, b=B), DeterministicFakeEmbedding(size=4)
    )
    inner = held.as_retriever().configurable_fields(search_kwargs=ConfigurableField("search"))
    config = {"configurable": {"search": {"filter": lambda document: document.id == "a"}}}
    retriever = AsyncPrefetchRetriever(retriever=inner)
    assert retriever.invoke("Why?", config) == documents(a=A)
    assert await retriever.ainvoke("Why?", config) == documents(a=A)
    llm = make_llm(retriever=retriever.with_config(config), prefetch=ONCE)
    assert llm.invoke("Why?").additional_kwargs["joined_documents"] == documents(a=A)
    function = RunnableLambda(lambda _: documents(a=A, b=B))
    assert AsyncPrefetchRetriever(retriever=function, k=1).invoke("?") == documents(a=A)


def test_one_call_prebuilds_a_vector_store_or_a_collection(make_llm, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "PAGE", 2)
    llm, embeddings = make_llm(), DeterministicFakeEmbedding(size=4)
    client = chromadb.PersistentClient(tmp_path / "chroma")
    chroma = Chroma.from_documents(documents(a=A, b=B, c=C), embeddings, client=client)
    (held,) = client.list_collections()
    held.add("no text", embeddings=[0, 0, 0, 1])
    assert llm.prebuild(chroma).built == llm.prebuild(held).already_stored == 3
    assert llm.forget(["b"]) == 1
    assert llm.prebuild(InMemoryVectorStore.from_texts([A, B], embeddings)).built == 1
    with pytest.raises(PrefetchRagError, match="VectorStoreRetriever holds: pass its vector store"):
        llm.prebuild(chroma.as_retriever())
