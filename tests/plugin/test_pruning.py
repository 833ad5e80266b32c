"""`prebuild(source, prune=True)` deletes what has left that source, and nothing else."""

import shutil

import pytest
from langchain_chroma import Chroma
from langchain_classic.retrievers import ParentDocumentRetriever
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.stores import InMemoryStore
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core import Document as LlamaDocument
from llama_index.core import MockEmbedding, StorageContext, VectorStoreIndex
from llama_index.core.node_parser import HierarchicalNodeParser, get_leaf_nodes
from llama_index.core.retrievers import AutoMergingRetriever

import llama_index_prefetch_rag
from langchain_prefetch_rag import AsyncPrefetchRetriever
from tests.helpers import ask, entries, hits, holds, rag_prompt
from tests.tiny import ROWS

TEXTS = [row["text"][:80].strip() for row in ROWS[:6]]
EMBEDDING = DeterministicFakeEmbedding(size=4)


def numbered(*numbers):
    return [Document(TEXTS[n], id=f"id-{n}", metadata={"source": f"file-{n}"}) for n in numbers]


def held(store):
    return [n for n, text in enumerate(TEXTS) if holds(store, text[:30])]


@pytest.fixture(scope="module")
def fitted():
    """The stores of this module start from the first one's quick fit, which takes the longest."""
    return {}


@pytest.fixture
def llm_on(make_llm, store, tmp_path, monkeypatch, fitted, tmp_path_factory):
    def make(is_default):
        monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path))
        folder = tmp_path / "store" if is_default else store
        if not fitted:
            fitted["store"] = tmp_path_factory.mktemp("fitted")
            make_llm(store=fitted["store"], codec="int8").prebuild([])
        shutil.copytree(fitted["store"], folder, dirs_exist_ok=True)
        return make_llm(store=None if is_default else folder, codec="int8"), folder

    return make


@pytest.fixture(params=["chroma on disk", "chroma in memory", "memory"])
def make_vectors(request, tmp_path):
    def make(name, documents):
        if request.param == "memory":
            return InMemoryVectorStore.from_documents(documents, EMBEDDING)
        if request.param == "chroma on disk":
            return Chroma.from_documents(
                documents, EMBEDDING, persist_directory=f"{tmp_path}/{name}"
            )
        return Chroma.from_documents(documents, EMBEDDING, collection_name=f"{tmp_path.name}{name}")

    return make


@pytest.mark.parametrize("is_default", [True, False])
def test_only_what_came_from_the_source_goes(llm_on, make_vectors, is_default):
    llm, store = llm_on(is_default)
    theirs, ours = make_vectors("a", numbered(0, 1)), make_vectors("b", numbered(0, 1, 2, 3))
    llm.prebuild(theirs)
    llm.prebuild(ours)
    ours.delete(["id-1", "id-2"])
    report = llm.prebuild(ours, prune=True)
    assert (report.pruned, report.spared, held(store)) == (1, 1, [0, 1, 3])
    theirs.delete(["id-0", "id-1"])
    assert (llm.prebuild(theirs, prune=True).pruned, held(store)) == (1, [0, 3])


def test_a_list_on_the_default_store_prunes_only_the_lists_that_it_resembles(llm_on):
    llm, store = llm_on(True)
    llm.prebuild(TEXTS[:3])
    llm.prebuild(TEXTS[3:])
    assert (llm.prebuild(TEXTS[4:], prune=True).pruned, held(store)) == (1, [0, 1, 2, 4, 5])
    assert llm.prebuild([], prune=True).pruned == 0


def test_a_vector_store_that_is_made_anew_is_the_same_source(llm_on, make_vectors):
    llm, store = llm_on(True)
    llm.prebuild(vectors := make_vectors("a", numbered(0, 1, 2)))
    if isinstance(vectors, Chroma):
        vectors.delete_collection()
    del vectors
    assert llm.prebuild(make_vectors("a", numbered(0, 1, 3)), prune=True).pruned == 1
    assert held(store) == [0, 1, 3]


def test_chunks_of_unknown_origin_stay_in_the_default_store_with_a_warning(llm_on, caplog):
    llm, store = llm_on(True)
    llm.prebuild(numbered(0, 1))
    shutil.rmtree(store / "v1" / "origins")  # as an earlier release left it
    edited = Document(TEXTS[2], metadata={"source": "file-1"})
    assert (llm.prebuild([edited], prune=True).pruned, held(store)) == (1, [0, 2])
    assert "prune left 1 chunks" in caplog.text


@pytest.mark.parametrize("is_default", [True, False])
def test_the_ids_of_an_evicted_chunk_and_of_a_deleted_twin_go(llm_on, is_default):
    llm, store = llm_on(is_default)
    twin = Document(TEXTS[0], id="twin", metadata={"source": "twin.pdf"})
    llm.prebuild(vectors := InMemoryVectorStore.from_documents([*numbered(0, 1), twin], EMBEDDING))
    for entry in entries(store):
        entry.unlink()
    vectors.delete(["id-1", "twin"])
    assert llm.prebuild(vectors, prune=True).pruned == 1
    names = ("id-0", "file-0", "id-1", "file-1", "twin")
    assert [name for name in names if holds(store, name)] == ["id-0", "file-0"]


def test_a_chunk_that_use_alone_stored_goes_with_its_source(llm_on, make_llm, make_vectors):
    llm, store = llm_on(True)
    vectors = make_vectors("a", numbered(0, 1))
    retriever = AsyncPrefetchRetriever(retriever=vectors.as_retriever(), look_ahead=False)
    reader = make_llm(store=None, retriever=retriever, build_misses=True, codec="int8")
    reader.invoke(rag_prompt(*(it.page_content for it in retriever.invoke("Who?"))))
    reader._engine.upkeep.wait_for_builds()
    vectors.delete(["id-1"])
    assert (llm.prebuild(vectors, prune=True).pruned, held(store)) == (1, [0])


def test_a_parent_retrievers_parents_are_stored_pruned_and_forgotten(llm_on):
    llm, store = llm_on(True)
    retriever = ParentDocumentRetriever(
        vectorstore=InMemoryVectorStore(EMBEDDING),
        docstore=InMemoryStore(),
        child_splitter=RecursiveCharacterTextSplitter(chunk_size=30, chunk_overlap=0),
    )
    retriever.add_documents([Document(text) for text in TEXTS[:3]], ids=["a", "b", "c"])
    assert llm.prebuild(retriever).built == 3
    assert hits(ask(llm, rag_prompt(TEXTS[1]))[1]) == [("b", True)]
    retriever.docstore.mdelete(["a"])
    assert llm.prebuild(AsyncPrefetchRetriever(retriever=retriever), prune=True).pruned == 1
    assert (llm.forget("b"), held(store)) == (1, [2])


def test_an_auto_merging_retrievers_parents_are_stored(make_llm, llm_on):
    _, store = llm_on(False)
    splitter = HierarchicalNodeParser.from_defaults([200, 60], chunk_overlap=0)
    nodes = splitter.get_nodes_from_documents([LlamaDocument(text=ROWS[0]["text"])])
    (storage := StorageContext.from_defaults()).docstore.add_documents(nodes)
    leaves = get_leaf_nodes(nodes)
    index = VectorStoreIndex(leaves, storage_context=storage, embed_model=MockEmbedding(2))
    llm = make_llm(kind=llama_index_prefetch_rag.PredictivePrefetchLLM, codec="int8")
    llm.prebuild(AutoMergingRetriever(index.as_retriever(), storage))
    assert len(entries(store)) == len({it.text for it in nodes}) > len(leaves)
