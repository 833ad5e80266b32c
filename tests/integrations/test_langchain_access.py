"""In LangChain, the model reads only what the call's own pipeline lets through."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from operator import itemgetter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain_chroma import Chroma
from langchain_classic.chains import create_retrieval_chain
from langchain_classic.chains.combine_documents import create_stuff_documents_chain
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_classic.retrievers.document_compressors import DocumentCompressorPipeline
from langchain_core.caches import InMemoryCache
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.prompts import PromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnableLambda, RunnableParallel
from langgraph.checkpoint.memory import InMemorySaver

from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchTextLLM
from prefetch_rag import PrefetchConfig, collect_reports
from tests.helpers import retriever_of
from tests.tenants import AHEAD, FETCHING, FILM, LATER, QUESTION, TENANTS, Reads, own, search

TENANT = ContextVar("tenant")


def found(query, tenant=None):
    return [
        Document(it.text, id=it.id, metadata={"owner": it.owner}) for it in search(query, tenant)
    ]


class Filtering(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager, filter=None, k=None):
        return found(query, filter)


def prompt(tenant, documents):
    context = "\n\n".join(each.page_content for each in documents)
    return f"Asked by {tenant}.\n\n{context}\n\nQuestion: {QUESTION}"


def allowed(tenant, documents):
    return [each for each in documents if each.metadata["owner"] in (None, tenant)]


def in_context(tenant, retriever):
    token = TENANT.set(tenant)
    try:
        return retriever.invoke(QUESTION)
    finally:
        TENANT.reset(token)


def by_config(part):
    inner = RunnableLambda(lambda query, config: found(query, config[part].get("tenant")))
    return inner, lambda tenant, it: it.invoke(QUESTION, {part: {"tenant": tenant}})


# Each is an inner retriever, and how a tenant's request calls our retriever around it.
IN_THE_CALL = {
    "an argument": (Filtering(), lambda tenant, it: it.invoke(QUESTION, filter=tenant)),
    "bind": (Filtering(), lambda tenant, it: it.bind(filter=tenant).invoke(QUESTION)),
    "configurable": by_config("configurable"),
    "metadata": by_config("metadata"),
    "a context variable": (RunnableLambda(lambda it: found(it, TENANT.get(None))), in_context),
}


async def streamed(chain, tenant):
    return [each async for each in chain.astream(tenant)]


def in_threads(work):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(work, TENANTS))


async def together(work):
    return await asyncio.gather(*map(work, TENANTS))


RUNS = {
    "invoke": lambda chain: in_threads(chain.invoke),
    "stream": lambda chain: in_threads(lambda it: list(chain.stream(it))),
    "batch": lambda chain: chain.batch(list(TENANTS)),
    "map": lambda chain: chain.map().invoke(list(TENANTS)),
    "ainvoke": lambda chain: asyncio.run(together(chain.ainvoke)),
    "astream": lambda chain: asyncio.run(together(lambda it: streamed(chain, it))),
    "abatch": lambda chain: asyncio.run(chain.abatch(list(TENANTS))),
}


@pytest.fixture
def reads(components):
    return Reads(components)


@pytest.fixture
def make(make_llm, reads):
    def pair(inner=None, **options):
        retriever = AsyncPrefetchRetriever(retriever=inner or Filtering())
        return retriever, make_llm(retriever=retriever, max_new_tokens=3, **options)

    return pair


def read_by(reads, chain, run):
    reads.clear()
    run(chain)
    return reads.by_tenant()


@pytest.mark.parametrize("pattern", IN_THE_CALL.values(), ids=IN_THE_CALL)
def test_every_fetch_has_the_calls_own_filter(make, reads, pattern):
    (retriever, llm), retrieve = make(pattern[0]), pattern[1]
    named_llm = llm.model_copy(update={"prefetch": PrefetchConfig(**FETCHING)})
    ask = RunnableLambda(lambda tenant: prompt(tenant, retrieve(tenant, retriever)))
    for name, run in RUNS.items():
        assert read_by(reads, ask | llm, run) == own("ahead"), name
        named = ask | named_llm
        assert read_by(reads, named, run) == own("ahead", "later"), name


def test_an_async_retrieval_is_repeated_by_its_async_method(make, reads):
    class ChecksWhenAsync(Filtering):
        def _get_relevant_documents(self, query, *, run_manager, filter=None):
            return found(query)

        async def _aget_relevant_documents(self, query, *, run_manager, filter=None):
            return found(query, filter)

    async def ask(tenant):
        return prompt(tenant, await retriever.ainvoke(QUESTION, filter=tenant))

    retriever, llm = make(ChecksWhenAsync(), prefetch=FETCHING)
    for name in ("ainvoke", "astream", "abatch"):
        assert read_by(reads, RunnableLambda(ask) | llm, RUNS[name]) == own("ahead", "later")


@pytest.mark.parametrize("look_ahead", [True, False], ids=["drops some", "drops nothing"])
def test_a_function_behind_the_retriever_decides(make, reads, look_ahead):
    retriever, llm = make(prefetch={"look_ahead": look_ahead})
    ask = RunnableLambda(lambda it: prompt(it, allowed(it, retriever.invoke(QUESTION))))
    for name, run in RUNS.items():
        assert read_by(reads, ask | llm, run) == own(*["ahead"] * look_ahead), name


@pytest.mark.parametrize("step", ["drops", "redacts"])
def test_a_named_way_is_not_taken_where_the_pipeline_changed_a_chunk(make, reads, step):
    def ask(tenant):
        if step == "drops":
            return prompt(tenant, allowed(tenant, retriever.invoke(QUESTION)))
        return prompt(tenant, retriever.invoke(QUESTION, filter=tenant)).replace("1952", "****")

    retriever, llm = make(prefetch=FETCHING)
    for name, run in RUNS.items():
        assert read_by(reads, RunnableLambda(ask) | llm, run) == own("ahead"), name
    report = (RunnableLambda(ask) | llm).invoke("acme").response_metadata["prefetch_rag"]
    assert any("dropped or changed" in note for note in report["notes"])
    assert "globex" not in json.dumps(report)


def test_the_report_holds_no_query_that_came_from_a_removed_chunk(make):
    retriever, llm = make()
    chain = retriever | (lambda _: prompt("acme", [])) | llm
    assert "Varga" not in json.dumps(chain.invoke(QUESTION).response_metadata)


def for_both(retriever):
    both = RunnableParallel({it: retriever.bind(filter=it) for it in TENANTS})
    return both | (lambda found: prompt("acme", found["acme"]))


UNKNOWN_WAYS = {
    "not made in the same run": lambda ours, llm: llm.invoke(
        prompt("acme", ours.invoke(QUESTION, filter="acme"))
    ),
    "cannot be seen": lambda _, llm: (
        Filtering().bind(filter="acme") | (lambda it: prompt("acme", it)) | llm
    ).invoke(QUESTION),
    "another retriever": lambda _, llm: (
        AsyncPrefetchRetriever(retriever=Filtering().bind(filter="acme"))
        | (lambda it: prompt("acme", it))
        | llm
    ).invoke(QUESTION),
    "different arguments": lambda ours, llm: (for_both(ours) | llm).invoke(QUESTION),
}


@pytest.mark.parametrize("why", UNKNOWN_WAYS)
def test_a_named_way_is_not_taken_where_the_calls_filter_is_unknown(make, reads, why):
    with collect_reports() as reports:
        UNKNOWN_WAYS[why](*make(prefetch=FETCHING))
    assert "later" not in reads.texts()[0] and "globex" not in reads.texts()[0]
    assert any(why in note for note in reports[0].notes)


def test_a_prompt_that_no_retrieval_led_to_fetches_nothing(make, reads):
    asked = []
    llm = make(RunnableLambda(lambda query: asked.append(query) or found(query)))[1]
    assert llm.invoke(QUESTION, max_new_tokens=20).response_metadata["prefetch_rag"]["notes"] == []
    assert asked == [] and "Varga" not in reads.texts()[0]


@pytest.mark.parametrize("prefetch", [{}, FETCHING], ids=["default", "named"])
async def test_an_agents_dynamic_prompt_keeps_its_filter(make, reads, prefetch):
    @dynamic_prompt
    def with_context(request):
        tenant = request.runtime.context["tenant"]
        return prompt(tenant, retriever.invoke(QUESTION, filter=tenant))

    (retriever, llm), saver = make(prefetch=prefetch), InMemorySaver()
    agent = create_agent(llm, [], middleware=[with_context], checkpointer=saver)

    def call(method):
        def ask(tenant):
            config = {"configurable": {"thread_id": f"{method.__name__}-{tenant}"}}
            return method({"messages": [("user", QUESTION)]}, config, context={"tenant": tenant})

        return ask

    in_threads(call(agent.invoke))
    await together(call(agent.ainvoke))
    assert reads.by_tenant() == sorted(own("ahead", *["later"] * bool(prefetch)) * 2)
    assert "globex" not in repr(saver.get({"configurable": {"thread_id": "invoke-acme"}}))


def test_every_document_that_is_read_is_in_the_chains_context(make, reads):
    retriever, llm = make()
    stuff = create_stuff_documents_chain(llm, PromptTemplate.from_template("{context}\n{input}"))
    context = create_retrieval_chain(retriever, stuff).invoke({"input": QUESTION})["context"]
    read = [each.id for each in (FILM, *AHEAD, *LATER) if each.text in reads.texts()[0]]
    assert sorted(read) == sorted(each.id for each in context) and len(read) == 3


class Best(BaseDocumentCompressor):
    top_n: int = 1

    def compress_documents(self, documents, query, callbacks=None):
        return documents[: self.top_n]


def test_a_reranker_that_keeps_one_gives_one_source(make):
    inside = make(
        ContextualCompressionRetriever(
            base_compressor=DocumentCompressorPipeline(transformers=[Best()]),
            base_retriever=Filtering(),
        )
    )
    outside = ContextualCompressionRetriever(base_compressor=Best(), base_retriever=make()[0])
    assert [len(it.invoke(QUESTION)) for it in (inside[0], outside)] == [1, 1]


WRAPPERS = {
    "retry": lambda it: it.with_retry(),
    "fallbacks": lambda it: it.with_fallbacks([Filtering()]),
    "configurable": lambda it: it.configurable_fields(k=ConfigurableField("k")),
    "compression": lambda it: ContextualCompressionRetriever(
        base_compressor=Best(top_n=9), base_retriever=it
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_inside_a_wrapper_it_still_fetches_with_the_calls_filter(make_llm, reads, wrap):
    outer = wrap(AsyncPrefetchRetriever(retriever=Filtering()))
    llm = make_llm(retriever=outer, prefetch=FETCHING, max_new_tokens=3)
    ask = RunnableLambda(lambda it: prompt(it, outer.invoke(QUESTION, filter=it)))
    assert read_by(reads, ask | llm, RUNS["batch"]) == own("ahead", "later")
    assert len(outer.invoke(QUESTION, {"configurable": {"k": 9}})) == 3


def test_a_named_way_is_not_taken_with_another_retrievals_context_variables(make, reads):
    def both(_):
        found = [in_context(tenant, retriever) for tenant in TENANTS]
        return llm.invoke(prompt("acme", found[0]))

    inner = IN_THE_CALL["a context variable"][0]
    retriever, llm = make(inner, prefetch=FETCHING | {"look_ahead": False})
    RunnableLambda(both).invoke(None)
    assert reads.by_tenant() == [("acme", [])]


def test_another_pipelines_lazy_results_are_left_unread(make):
    make()
    assert len(list(retriever_of(lambda query: iter(found(query))).invoke(QUESTION))) == 1


def test_an_input_that_is_no_string_is_not_reworded(make):
    retriever = make(RunnableLambda(lambda it: found(it["query"], it["tenant"])))[0]
    assert [it.id for it in retriever.invoke({"query": QUESTION, "tenant": "acme"})] == ["film"]


@pytest.mark.parametrize("options", [{}, {"kind": PredictivePrefetchTextLLM}], ids=["chat", "text"])
async def test_an_answer_that_fetched_is_not_served_to_another_from_the_cache(make, reads, options):
    config = FETCHING | {"look_ahead": False}
    retriever, llm = make(prefetch=config, cache=InMemoryCache(), **options)
    chain = RunnableLambda(lambda it: prompt("all", retriever.invoke(QUESTION, filter=it))) | llm
    chain.invoke("acme"), chain.invoke("globex"), await chain.ainvoke("acme")
    assert reads.by_tenant() == [("all", [f"{it}-later"]) for it in ("acme", "acme", "globex")]
    for _ in range(2):
        llm.invoke("Asked by all.", prefetch={})
    assert len(reads) == 4


PRIVATE = [each.id for each in (*AHEAD, *LATER)]
PLACES = ["the store", "an argument", "inside", "behind", "a reranker", "the prompt"]


@settings(
    max_examples=20,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    banned=st.sets(st.sampled_from(PRIVATE), min_size=1),
    place=st.sampled_from(PLACES),
    redacts=st.booleans(),
    run=st.sampled_from(sorted(RUNS)),
    is_named=st.booleans(),
)
def test_no_filter_at_any_place_is_bypassed(make, reads, banned, place, redacts, run, is_named):
    def hidden(text):
        for word in banned:
            text = text.replace(word, "[REDACTED]")
        return text

    def rule(documents, applies=True):
        if not applies:
            return documents
        if redacts:
            return [Document(hidden(each.page_content), id=each.id) for each in documents]
        return [each for each in documents if each.id not in banned]

    class Store(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager, filter=False):
            return rule(found(query), filter or place == "the store")

    class Reranker(BaseDocumentCompressor):
        def compress_documents(self, documents, query, callbacks=None):
            return rule(documents, place == "a reranker")

    # To name the way is to say that no rule stands behind the retriever.
    is_named &= place in PLACES[:3]
    inner = Store() | rule if place == "inside" else Store()
    retriever, llm = make(inner, prefetch=FETCHING if is_named else {})
    bound = RunnableLambda(lambda it: retriever.invoke(it, filter=True))
    outer = bound if place == "an argument" else retriever
    if place == "a reranker":
        outer = ContextualCompressionRetriever(base_compressor=Reranker(), base_retriever=outer)
    context = (lambda _: QUESTION) | outer | (lambda it: rule(it, place == "behind"))
    write = RunnableLambda(itemgetter("it")) | (lambda it: prompt("all", it))
    chain = {"it": context} | write | (hidden if place == "the prompt" else str) | llm
    expected = {it for it in PRIVATE if is_named or "ahead" in it} - banned
    assert [set(it) for _, it in read_by(reads, chain, RUNS[run])] == [expected] * 2


def test_a_real_model_does_not_tell_another_tenants_figure(real_llm, embeddings, tmp_path):
    texts = {
        "acme": "The budget of Project Falcon is 73 million dollars.",
        "globex": "Globex repaints the kitchen of its canteen every spring.",
    }
    documents = [Document(text, metadata={"tenant": it}) for it, text in texts.items()]
    store = Chroma.from_documents(documents, embeddings, persist_directory=str(tmp_path))
    retriever = AsyncPrefetchRetriever(retriever=store.as_retriever())
    llm, question = real_llm.with_retriever(retriever), "What is the budget of Project Falcon?"

    def ask(tenant):
        (document,) = retriever.invoke(question, filter={"tenant": tenant})
        return f"{document.page_content}\n\nQuestion: {question}"

    for each in (llm, llm.bind(prefetch=FETCHING)):
        answers = (RunnableLambda(ask) | each).batch(list(TENANTS))
        assert ["73" in answer.text for answer in answers] == [True, False]
