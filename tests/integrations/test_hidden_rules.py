"""An access rule in a `threading.local`, or on an object that all requests share, still holds."""

import asyncio
import threading
from types import SimpleNamespace

import chromadb
import pytest
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core import MockEmbedding, SQLDatabase, VectorStoreIndex
from llama_index.core.graph_stores import SimplePropertyGraphStore
from llama_index.core.llms import MockLLM
from llama_index.core.postprocessor import KeywordNodePostprocessor, SimilarityPostprocessor
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import (
    AutoMergingRetriever,
    LLMSynonymRetriever,
    SQLRetriever,
    VectorIndexAutoRetriever,
)
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.vector_stores import (
    MetadataFilter,
    MetadataFilters,
    SimpleVectorStore,
    VectorStoreInfo,
)
from llama_index.vector_stores.chroma import ChromaVectorStore
from sqlalchemy import create_engine

import langchain_prefetch_rag
from llama_index_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from llama_index_prefetch_rag.snapshots import MAX_ITEMS, snapshot
from prefetch_rag import collect_reports
from tests.integrations.test_llama_index_access import Store, allowed, postprocessor, template
from tests.tenants import AHEAD, QUESTION, TENANTS, Reads, search


def nodes_for(place):
    """Without a tenant, as on a thread that has set none, it finds everything."""

    class Ruled(Store):
        def _retrieve(self, query_bundle):
            found = search(query_bundle.query_str, getattr(place, "tenant", None))
            return [NodeWithScore(node=TextNode(id_=it.id, text=it.text)) for it in found]

    return Ruled()


@pytest.fixture
def index(tmp_path):
    chroma = ChromaVectorStore(chromadb.PersistentClient(tmp_path).create_collection("docs"))
    index = VectorStoreIndex.from_vector_store(chroma, MockEmbedding(embed_dim=2))
    index.insert_nodes(
        [TextNode(id_=it.id, text=it.text, extra_info={"a": it.owner}) for it in AHEAD]
    )
    return index


def only(tenant):
    return MetadataFilters(filters=[MetadataFilter(key="a", value=tenant)])


def test_looking_ahead_keeps_a_rule_of_the_thread(make_llm):
    def find(query):
        return [Document(it.text, id=it.id) for it in search(query, getattr(local, "tenant", None))]

    local = threading.local()
    ours = langchain_prefetch_rag.AsyncPrefetchRetriever(retriever=RunnableLambda(find))
    theirs = AsyncPrefetchRetriever(nodes_for(local), look_ahead=True)
    make_llm(retriever=ours)
    for local.tenant in TENANTS:
        found = [[it.id for it in ours.invoke(QUESTION)]]
        for nodes in (theirs.retrieve(QUESTION), asyncio.run(theirs.aretrieve(QUESTION))):
            found.append([each.node_id for each in nodes])
        assert found == [["film", f"{local.tenant}-ahead"]] * 3


async def test_no_request_comes_between_the_fetches_of_a_blocking_retriever():
    async def ask(tenant):
        shared.tenant = tenant
        return [each.node_id for each in await retriever.aretrieve(QUESTION)]

    retriever = AsyncPrefetchRetriever(nodes_for(shared := SimpleNamespace()), look_ahead=True)
    assert await asyncio.gather(*map(ask, TENANTS)) == [["film", f"{it}-ahead"] for it in TENANTS]


async def test_async_requests_may_change_the_filter_of_one_stock_retriever(index, monkeypatch):
    async def ask(tenant):
        filters.filters[0].value = tenant
        return [each.node_id for each in await retriever.aretrieve(QUESTION)]

    def query(*arguments, **options):
        threads.add(threading.current_thread())
        return stock(*arguments, **options)

    threads, stock = set(), ChromaVectorStore.query
    monkeypatch.setattr(ChromaVectorStore, "query", query)
    inner = index.as_retriever(filters=(filters := only("nobody")))
    retriever = AsyncPrefetchRetriever(inner, look_ahead=True)
    assert await asyncio.gather(*map(ask, TENANTS)) == [[f"{it}-ahead"] for it in TENANTS]
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("rule", ["retriever", "postprocessor", "no subclass", "filters"])
def test_a_stream_that_is_read_later_takes_no_other_tenants_rule(
    make_llm, components, index, monkeypatch, rule
):
    monkeypatch.setattr("prefetch_rag.prefetch.forecast.MIN_LACKING", 0)
    monkeypatch.setattr("prefetch_rag.prefetch.gap.MIN_LACKING", 0)
    local, reads, streams = threading.local(), Reads(components), []
    llm = make_llm(kind=PredictivePrefetchLLM)
    check = postprocessor(lambda nodes: allowed(getattr(local, "tenant", ""), nodes))

    class NoSubclass:
        def postprocess_nodes(self, nodes, query_bundle=None):
            return check.postprocess_nodes(nodes, query_bundle)

    retriever = nodes_for(local) if rule == "retriever" else index.as_retriever()
    for local.tenant in TENANTS:
        retriever._filters = only(local.tenant) if rule == "filters" else None
        checks = {"postprocessor": [check], "no subclass": [NoSubclass()]}.get(rule)
        options = {"text_qa_template": template(local.tenant), "node_postprocessors": checks}
        engine = RetrieverQueryEngine.from_args(retriever, llm, streaming=True, **options)
        streams.append(engine.query(QUESTION).response_gen)
    with collect_reports() as reports:
        for stream in streams:
            list(stream)
    assert all(it.startswith(tenant) for tenant, read in reads.by_tenant() for it in read)
    fetched = {id for fetch in reports[0].retrievals for id in fetch.chunk_ids}
    assert fetched == ({"acme-ahead"} if rule == "filters" else set())


def test_only_llama_indexs_own_classes_have_a_snapshot(index):
    class AnotherStore(SimpleVectorStore):
        pass

    def merging(inner):
        return AsyncPrefetchRetriever(AutoMergingRetriever(inner, index.storage_context))

    steps = [SimilarityPostprocessor(), KeywordNodePostprocessor.model_construct()]
    assert snapshot(AsyncPrefetchRetriever(merging(index.as_retriever()), steps))
    unknown, hooked = index.as_retriever(), index.as_retriever(vector_store_kwargs={"a": only})
    unknown._vector_store = AnotherStore()
    AnotherStore.__module__ = "llama_index.vector_stores.another"
    assert not any(snapshot(merging(each)) for each in (Store(), unknown, hooked))

    stock = [index.as_retriever()] * MAX_ITEMS
    hooked._kwargs = {"many": [*stock, Store()]}
    assert not snapshot(hooked)
    info = VectorStoreInfo(content_info="", metadata_info=[])
    assert snapshot(automatic := VectorIndexAutoRetriever(index, info, MockLLM()))
    index._vector_store = AnotherStore()
    assert not snapshot(automatic)
    assert not snapshot(SQLRetriever(SQLDatabase(create_engine("sqlite://"))))
    assert not snapshot(LLMSynonymRetriever(SimplePropertyGraphStore(), llm=MockLLM()))


@pytest.mark.parametrize("allowed", [{"a"}, ["a"], list(map(str, range(MAX_ITEMS + 1)))])
def test_a_snapshot_keeps_the_ids_that_were_allowed(index, allowed):
    shared = allowed.copy()
    copied = snapshot(index.as_retriever(doc_ids=shared))
    shared.clear()
    assert copied._doc_ids == allowed
