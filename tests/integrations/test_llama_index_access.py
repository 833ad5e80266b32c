"""In LlamaIndex, the model reads only what the call's own engine lets through."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import chromadb
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from llama_index.core import MockEmbedding, PromptTemplate, Settings, VectorStoreIndex
from llama_index.core.chat_engine import CondensePlusContextChatEngine, ContextChatEngine
from llama_index.core.evaluation import FaithfulnessEvaluator
from llama_index.core.extractors import KeywordExtractor
from llama_index.core.llms import ChatMessage, MockLLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.prompts import RichPromptTemplate
from llama_index.core.query_engine import CitationQueryEngine, RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever, QueryFusionRetriever, VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.chroma import ChromaVectorStore

from llama_index_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import collect_reports
from tests.tenants import AHEAD, FETCHING, LATER, QUESTION, TENANTS, Reads, own, search


@dataclass
class TenantsQuery(QueryBundle):
    tenant: str | None = None


class Store(BaseRetriever):
    def __init__(self, tenant=None):
        super().__init__()
        self.tenant, self.asked = tenant, []

    def _retrieve(self, query_bundle):
        self.asked.append(query_bundle.query_str)
        found = search(query_bundle.query_str, getattr(query_bundle, "tenant", self.tenant))
        return [NodeWithScore(node=TextNode(id_=it.id, text=it.text), score=1) for it in found]


def postprocessor(change):
    class Own(BaseNodePostprocessor):
        def _postprocess_nodes(self, nodes, query_bundle=None):
            return change(nodes)

    return Own()


def allowed(tenant, nodes):
    return [each for each in nodes if each.node_id.startswith(("film", tenant))]


def redacting(pattern):
    def redact(nodes):
        for each in nodes:
            each.node.set_content(re.sub(pattern, "[REDACTED]", each.text))
        return nodes

    return redact


def template(tenant, **options):
    return PromptTemplate(f"Asked by {tenant}.\n\n{{context_str}}\n\n{{query_str}}", **options)


async def read_to_the_end(response):
    if "Streaming" in type(response := await response).__name__:
        return [each async for each in response.async_response_gen()]
    return response


def ask_together(ask, is_async):
    async def both():
        return await asyncio.gather(*(read_to_the_end(ask(it)) for it in TENANTS))

    if is_async:
        return asyncio.run(both())
    with ThreadPoolExecutor() as threads:
        responses = threads.map(ask, TENANTS)
        streams = [it.response_gen for it in responses if "Streaming" in type(it).__name__]
        return list(threads.map(list, streams))


def querying(streaming, is_async, kind=RetrieverQueryEngine):
    def run(llm, parts, query=lambda _: QUESTION):
        def ask(tenant):
            options = {"text_qa_template": template(tenant), "streaming": streaming}
            engine = kind.from_args(llm=llm, **options | parts(tenant))
            return (engine.aquery if is_async else engine.query)(query(tenant))

        return ask_together(ask, is_async)

    return run


def chatting(kind, method):
    def run(llm, parts):
        def ask(tenant):
            engine = kind.from_defaults(
                llm=llm, system_prompt=f"Asked by {tenant}", **parts(tenant)
            )
            return getattr(engine, method)(QUESTION)

        return ask_together(ask, method.startswith("a"))

    return run


QUERIES = {f"query {it} {at}": querying(it, at) for it in (False, True) for at in (False, True)}
RUNS = QUERIES | {
    f"{kind.__name__}.{method}": chatting(kind, method)
    for kind in (ContextChatEngine, CondensePlusContextChatEngine)
    for method in ("chat", "achat", "stream_chat", "astream_chat")
}


@pytest.fixture
def reads(components):
    return Reads(components)


@pytest.fixture
def make(make_llm, reads, monkeypatch):
    monkeypatch.setattr(Settings, "_llm", None)

    def pair(**options):
        retriever, options = AsyncPrefetchRetriever(Store()), {"max_new_tokens": 3} | options
        return retriever, make_llm(kind=PredictivePrefetchLLM, retriever=retriever, **options)

    return pair


@pytest.fixture
def always_lacking(monkeypatch):
    """Every answer fetches by default, and `Store` passes for a retriever of LlamaIndex's own."""
    monkeypatch.setattr("prefetch_rag.prefetch.forecast.MIN_LACKING", 0)
    monkeypatch.setattr("prefetch_rag.prefetch.gap.MIN_LACKING", 0)
    monkeypatch.setattr(Store, "__module__", "llama_index.core")
    monkeypatch.setattr(Store, "__copy__", lambda self: self, raising=False)


def read_by(reads, run, *arguments):
    reads.clear()
    run(*arguments)
    return reads.by_tenant()


@pytest.mark.parametrize("prefetch", [{}, FETCHING], ids=["default", "named"])
def test_an_access_check_among_the_postprocessors_sees_every_node(make, reads, prefetch):
    def parts(tenant):
        check = postprocessor(lambda nodes: allowed(tenant, nodes))
        return {"retriever": retriever, "node_postprocessors": [check]}

    retriever, llm = make(prefetch=prefetch)
    for name, run in RUNS.items():
        assert read_by(reads, run, llm, parts) == own("ahead", *["later"] * bool(prefetch)), name


def test_an_engine_fetches_through_its_own_retriever_and_not_the_llms(make, reads):
    retriever, llm = make(prefetch=FETCHING)
    for name, run in RUNS.items():
        assert read_by(reads, run, llm, lambda it: {"retriever": Store(it)}) == own("later"), name
    assert retriever.retriever.asked == []


def test_a_query_bundles_own_fields_reach_every_fetch(make, reads):
    retriever, llm = make(prefetch=FETCHING)
    arguments = (
        llm,
        lambda _: {"retriever": retriever},
        lambda it: TenantsQuery(QUESTION, tenant=it),
    )
    for name, run in QUERIES.items():
        assert read_by(reads, run, *arguments) == own("ahead", "later"), name


def test_by_default_an_engine_fetches_what_its_nodes_lack_and_keeps_its_filters(
    make_llm, reads, tmp_path, monkeypatch
):
    texts = ["The kitchen is green.", "The budget of Project Falcon is 73 million dollars."]
    nodes = [
        TextNode(text=it, metadata={"tenant": at}) for it, at in zip(texts, TENANTS, strict=True)
    ]
    chroma = ChromaVectorStore(chromadb.PersistentClient(tmp_path).create_collection("docs"))
    index = VectorStoreIndex.from_vector_store(chroma, MockEmbedding(embed_dim=2))
    index.insert_nodes(nodes)
    retriever = AsyncPrefetchRetriever(index.as_retriever())
    llm = make_llm(kind=PredictivePrefetchLLM, retriever=retriever)
    monkeypatch.setattr(Settings, "_llm", llm)
    llm.prebuild(index)
    filters = MetadataFilters(filters=[MetadataFilter(key="tenant", value="acme")])
    with collect_reports() as reports:
        index.as_query_engine(filters=filters).query("What is the budget of Project Falcon?")
    assert reports[0].retrievals[0].chunk_ids == [nodes[0].node_id]
    assert "kitchen" in reads.texts()[0] and "73 million" not in reads.texts()[0]


def test_what_is_redacted_stays_redacted_in_the_prompt_and_the_sources(make, reads):
    retriever, llm = make(prefetch=FETCHING)
    hide = postprocessor(redacting("acme|globex"))
    response = RetrieverQueryEngine.from_args(retriever, llm, node_postprocessors=[hide]).query(
        QUESTION
    )
    for text in (reads.texts()[0], " ".join(each.text for each in response.source_nodes)):
        assert "[REDACTED]-later" in text and not re.search("acme|globex", text)


@pytest.mark.parametrize("top_n", [1, 4])
@pytest.mark.parametrize("is_ours", [False, True], ids=["the engine's", "the retriever's"])
async def test_a_reranker_limits_the_sources(make, top_n, is_ours):
    best = [postprocessor(lambda nodes: nodes[:top_n])]
    retriever = AsyncPrefetchRetriever(Store(), best * is_ours, look_ahead=True)
    options = {"node_postprocessors": best * (not is_ours)}
    engine = RetrieverQueryEngine.from_args(retriever, make(prefetch=FETCHING)[1], **options)
    responses = engine.query(QUESTION), await engine.aquery(QUESTION)
    assert [len(each.source_nodes) for each in responses] == [top_n] * 2


class ChecksInQuery(RetrieverQueryEngine):
    def _query(self, query_bundle):
        return self.synthesize(query_bundle, allowed("acme", self.retrieve(query_bundle)))


def by_hand(retriever, llm):
    engine, query = RetrieverQueryEngine.from_args(retriever, llm), QueryBundle(QUESTION)
    return engine.synthesize(query, allowed("acme", engine.retrieve(query)))


def with_template(template):
    def run(retriever, llm):
        RetrieverQueryEngine.from_args(retriever, llm, text_qa_template=template).query(QUESTION)

    return run


class OwnTemplate(PromptTemplate):
    pass


class Guard(MockLLM):
    llm: Any = None

    def complete(self, prompt, formatted=False, **options):
        return self.llm.complete(prompt.replace("globex", ""))


def with_llm(change):
    return lambda it, llm: RetrieverQueryEngine.from_args(it, change(llm)).query(QUESTION)


def guarded(llm):
    (guard := Guard()).llm = llm
    return guard


def overriding_chat(llm):
    class Own(type(llm)):
        def chat(self, messages, **options):
            return super().chat(messages, **options)

    return Own(**{name: getattr(llm, name) for name in llm.model_fields_set})


HIDE = {"context_str": lambda **it: it["context_str"].replace("globex", "")}
OWN_WRITER = {"messages_to_prompt": lambda turns: turns[-1].content}
UNKNOWN_WAYS = {
    "a subclass": lambda it, llm: ChecksInQuery.from_args(it, llm).query(QUESTION),
    "by hand": by_hand,
    "a template's function": with_template(template("acme", function_mappings=HIDE)),
    "a template's class": with_template(OwnTemplate("{context_str} {query_str}")),
    "a Jinja filter": with_template(RichPromptTemplate("{{ context_str | trim }} {{ query_str }}")),
    "a wrapper of the LLM": with_llm(guarded),
    "a subclass of the LLM": with_llm(overriding_chat),
    "a prompt writer": with_llm(lambda llm: llm.model_copy(update=OWN_WRITER)),
    "citations": lambda it, llm: CitationQueryEngine(it, llm).query(QUESTION),
}


@pytest.mark.parametrize("run", UNKNOWN_WAYS.values(), ids=UNKNOWN_WAYS)
def test_an_engine_whose_way_is_not_known_fetches_nothing(make, run, always_lacking):
    retriever, llm = make(prefetch={"look_ahead": False}, max_new_tokens=12)
    run(retriever, llm)
    assert retriever.retriever.asked == [QUESTION]
    RetrieverQueryEngine.from_args(retriever, llm).query(QUESTION)
    assert len(retriever.retriever.asked) > 2


def test_a_named_way_is_not_taken_where_an_engine_dropped_a_node(make, reads):
    retriever, llm = make(prefetch=FETCHING)
    with collect_reports() as reports:
        ChecksInQuery.from_args(retriever, llm).query(QUESTION)
    assert "globex" not in reads.texts()[0] + reports[0].model_dump_json()
    assert any("dropped or changed" in note for note in reports[0].notes)


def test_a_subclass_that_checks_only_when_async_is_fetched_through_that_method(make, reads):
    class Checking(RetrieverQueryEngine):
        async def aretrieve(self, query_bundle):
            return allowed(
                query_bundle.tenant, await super().aretrieve(QueryBundle(str(query_bundle)))
            )

    retriever, llm = make(prefetch=FETCHING)
    arguments = (
        llm,
        lambda _: {"retriever": retriever},
        lambda it: TenantsQuery(QUESTION, tenant=it),
    )
    assert read_by(reads, querying(False, True, Checking), *arguments) == own("ahead", "later")


def test_a_stock_chat_engine_fetches_by_default(make, always_lacking):
    retriever, llm = make(max_new_tokens=12)
    for kind in (ContextChatEngine, CondensePlusContextChatEngine):
        response = kind.from_defaults(retriever, llm=llm).chat(QUESTION)
        assert "acme-ahead" in [each.node_id for each in response.source_nodes]
        assert retriever.retriever.asked[-1].startswith(QUESTION)


async def test_an_async_check_in_a_chroma_retriever_is_not_skipped(tmp_path):
    class Checking(VectorIndexRetriever):
        async def _aretrieve(self, query_bundle):
            return allowed("acme", await super()._aretrieve(query_bundle))

    chroma = ChromaVectorStore(chromadb.PersistentClient(tmp_path).create_collection("docs"))
    index = VectorStoreIndex.from_vector_store(chroma, MockEmbedding(embed_dim=2))
    index.insert_nodes([TextNode(id_=it.id, text=it.text) for it in AHEAD])
    found = await AsyncPrefetchRetriever(Checking(index)).aretrieve(QUESTION)
    assert [each.node_id for each in found] == ["acme-ahead"]


def test_inside_a_fusion_it_looks_ahead_and_added_nodes_rank_last(make):
    class Scoring(Store):
        def _retrieve(self, query_bundle):
            nodes, score = super()._retrieve(query_bundle), 0.5 if "?" in str(query_bundle) else 0.9
            return [NodeWithScore(node=each.node, score=score) for each in nodes]

    llm, ours = make()[1], AsyncPrefetchRetriever(Scoring("acme"))
    llm.retriever = fusion = QueryFusionRetriever([ours], llm, num_queries=1, use_async=False)
    assert [each.node_id for each in fusion.retrieve(QUESTION)] == ["film", "acme-ahead"]


def test_a_prompt_that_no_retrieval_led_to_fetches_nothing(make, reads):
    retriever, llm = make(max_new_tokens=12)
    with collect_reports() as reports:
        KeywordExtractor(llm=llm, show_progress=False)([TextNode(text="The kitchen is green.")])
        FaithfulnessEvaluator(llm).evaluate(QUESTION, "In Trieste.", ["The kitchen is green."])
        engine = CondensePlusContextChatEngine.from_defaults(Store("nobody"), llm)
        engine.chat(QUESTION, [ChatMessage("Hello"), ChatMessage("Hello.", role="assistant")])
    assert [each.retrievals for each in reports[:3]] == [[]] * 3
    assert retriever.retriever.asked == [] and "Varga" not in "".join(reads.texts()[:3])


PRIVATE = [each.id for each in (*AHEAD, *LATER)]


@settings(
    max_examples=20,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    banned=st.sets(st.sampled_from(PRIVATE), min_size=1),
    place=st.sampled_from(["the store", "our retriever", "around it", "the engine"]),
    redacts=st.booleans(),
    run=st.sampled_from(sorted(RUNS)),
    is_named=st.booleans(),
)
def test_no_filter_at_any_place_is_bypassed(make, reads, banned, place, redacts, run, is_named):
    def drop(nodes):
        return [each for each in nodes if each.node_id not in banned]

    def ruled(inner, applies):
        class Ruled(BaseRetriever):
            def _retrieve(self, query_bundle):
                return rule(inner.retrieve(query_bundle))

        return Ruled() if applies else inner

    rule = redacting("|".join(sorted(banned))) if redacts else drop
    steps = {at: [postprocessor(rule)] * (place == at) for at in ("our retriever", "the engine")}
    ours = AsyncPrefetchRetriever(ruled(Store(), place == "the store"), steps["our retriever"])
    llm = make(prefetch=FETCHING if is_named else {})[1].with_retriever(ours)
    parts = {
        "retriever": ruled(ours, place == "around it"),
        "node_postprocessors": steps["the engine"],
    }
    expected = {it for it in PRIVATE if is_named or "ahead" in it} - banned
    assert [set(it) for _, it in read_by(reads, RUNS[run], llm, lambda _: parts)] == [expected] * 2
