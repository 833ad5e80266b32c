"""Forgetting, pruning, building in the background, and storing with no wrapped retriever."""

import threading
import uuid

import chromadb
import pytest
from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from llama_index.core import Document as LlamaDocument
from llama_index.core import MockEmbedding, StorageContext, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from llama_index.vector_stores.chroma import ChromaVectorStore

import llama_index_prefetch_rag
from prefetch_rag import PrefetchRagError, collect_reports
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli import indexing
from prefetch_rag.reuse.building import background
from prefetch_rag.util import files
from tests.helpers import (
    PATIENCE_S,
    ask,
    documents,
    entries,
    hits,
    holds,
    rag_prompt,
    retriever_of,
    until,
)
from tests.tiny import ROWS, A, B, C, tiny_model

LONG = ROWS[0]["text"]


@pytest.fixture
def make_llama(make_llm):
    def make(**options):
        kind, prefetch = llama_index_prefetch_rag.PredictivePrefetchLLM, {"mode": "off"}
        return make_llm(kind=kind, prefetch=prefetch, max_new_tokens=2, **options)

    return make


@pytest.fixture(params=["memory", "chroma"])
def index(request, tmp_path):
    vectors = None
    if request.param == "chroma":
        collection = chromadb.PersistentClient(tmp_path / "chroma").create_collection("docs")
        vectors = ChromaVectorStore(collection)
    return VectorStoreIndex.from_documents(
        [LlamaDocument(text=LONG, id_="long"), LlamaDocument(text=B, id_="short")],
        StorageContext.from_defaults(vector_store=vectors),
        transformations=[SentenceSplitter(chunk_size=100, chunk_overlap=0)],
        embed_model=MockEmbedding(embed_dim=2),
    )


def nodes_of(index, document):
    found = index.as_retriever(similarity_top_k=20).retrieve("all")
    return [each for each in found if each.node.ref_doc_id == document]


@pytest.mark.parametrize("by", ["document id", "document", "nodes", "new node ids", "prune"])
def test_a_document_leaves_no_text_and_takes_no_other_along(make_llama, index, store, by):
    built = make_llama().prebuild(index).built
    index.update_ref_doc(document := LlamaDocument(text=LONG, id_="long"))
    nodes = nodes_of(index, "long")
    assert len(nodes) == built - 1 > 1
    assert holds(store, LONG[:40])

    llm = make_llama(retriever=index.as_retriever())
    if by == "prune":
        index.delete_ref_doc("long")
        assert llm.prebuild(index, prune=True).pruned == len(nodes)
    else:
        items = {"document id": ["long"], "document": document, "nodes": nodes}
        assert llm.forget(items.get(by, [each.node_id for each in nodes])) == len(nodes)
    assert (holds(store, LONG[:40]), holds(store, '"long"')) == (False, False)
    assert (len(entries(store)), holds(store, '"short"')) == (1, True)


def test_langchain_forgets_by_source_document_and_text(make_llm, store, tmp_path, caplog):
    parts = [
        Document(text, metadata={"source": file})
        for text, file in zip([A, B, C], "xxy", strict=True)
    ]
    vectors = Chroma.from_documents(
        parts, DeterministicFakeEmbedding(size=4), persist_directory=str(tmp_path / "db")
    )
    llm, whole = make_llm(), Document(A + B, metadata={"source": "x"})
    named, unstored = Document(A + B, id="own", metadata=whole.metadata), Document("A part.")
    unstored.metadata = whole.metadata
    cases = [("x", 2), (whole, 2), (named, 2), ([parts[0], unstored], 1), ([C], 1), (vectors, 3)]
    for items, count in cases:
        llm.prebuild(vectors)
        assert (llm.forget(items), len(entries(store))) == (count, 3 - count)
    assert llm.forget(ids=["x"]) == llm.forget(parts) == 0
    assert "found nothing" not in caplog.text  # those had been forgotten already
    assert llm.forget(Document("Never stored.")) == 0
    assert "found nothing" in caplog.text and "pass the nodes" not in caplog.text
    assert llm.forget(ids=["x", "z"]) == 0
    assert "pass the nodes" in caplog.text


@pytest.mark.parametrize("is_remote", [False, True])
def test_another_machine_prunes_and_forgets_by_source(
    make_llm, store, is_remote, monkeypatch, tmp_path
):
    def machine(model=None):
        monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / uuid.uuid4().hex))
        return make_llm(model, store=f"file://{store}" if is_remote else store)

    machine().prebuild([Document(A, metadata={"source": "x"}), Document(B), Document(C)])
    assert machine().prebuild([A, B], prune=True).pruned == 1
    assert machine().forget("x") == 1
    assert [holds(store, text[:30]) for text in (A, B, C)] == [False, True, False]


def test_pruning_spares_what_only_other_models_hold_and_a_failed_listing_prunes_nothing(
    make_llm, store
):
    def failing():
        yield B
        raise ConnectionError

    make_llm(tiny_model(num_hidden_layers=1)).prebuild([A, C])
    (llm := make_llm()).prebuild([A, B])
    with pytest.raises(PrefetchRagError):
        llm.prebuild(failing(), prune=True)
    assert len(entries(store)) == 4
    llm.prebuild([B], prune=True)
    assert [holds(store, text[:30]) for text in (A, B, C)] == [False, True, True]


@pytest.fixture
def held_back():
    """A, and then B and C once the event is set."""
    go = threading.Event()

    def each():
        yield from documents(a=A)
        assert go.wait(PATIENCE_S)
        yield from documents(b=B, c=C)

    return each(), go


def test_a_background_build_lets_calls_through_and_obeys_forget(make_llm, held_back):
    (chunks, go), llm = held_back, make_llm()
    build = llm.prebuild(chunks, wait=False)
    until(lambda: build.progress.done == 1)
    assert ask(llm, "Hello")[1].output_tokens
    assert not build.done()
    llm.forget("b")
    go.set()
    assert (build.result(PATIENCE_S).built, build.progress) == (2, (3, None))
    assert hits(ask(llm, rag_prompt(A, B, C))[1]) == [("a", True), ("c", True)]


def test_a_cancelled_build_keeps_its_work_and_prunes_nothing(make_llm, held_back, store):
    (chunks, go), llm = held_back, make_llm()
    llm.prebuild([C])
    build = llm.prebuild(chunks, wait=False, prune=True)
    until(lambda: build.progress.done == 1)
    build.cancel()
    go.set()
    assert (build.result(PATIENCE_S).built, len(entries(store))) == (1, 2)


def test_a_failed_background_build_is_logged_and_raised(make_llm, caplog):
    with pytest.raises(PrefetchRagError, match="got int"):
        make_llm().prebuild([1], wait=False).result(PATIENCE_S)
    assert "in the background failed" in caplog.text


def test_langchain_stores_what_an_unwrapped_retriever_put_in_the_prompt(make_llm, store):
    llm = make_llm(build_misses=True)
    found = [Document(A, id="a", metadata={"source": "x"}), Document(B, id="unused")]
    chain = retriever_of(lambda _: found) | (lambda it: rag_prompt(it[0].page_content)) | llm
    assert hits(ask(chain, "Why?")[1]) == [("a", False)]
    llm._engine.upkeep.wait_for_builds()
    assert hits(ask(chain, "Why?")[1]) == [("a", True)]
    assert len(entries(store)) == make_llm().forget("x") == 1


def test_another_pipelines_retrieval_lends_no_text_and_no_name(make_llm, store):
    llm = make_llm(build_misses=True)
    for found in (documents(ours=B), documents(theirs=B, secret=f"{LONG} It pays 9,000.")):
        retriever_of(lambda _, found=found: found).invoke("What was the total?")
    report = ask(llm, rag_prompt(B, LONG))[1]
    llm._engine.upkeep.wait_for_builds()
    assert hits(report) == [(Chunk.of(B).id, False)]
    assert [holds(store, it) for it in (B[:40], "It pays", "theirs")] == [True, False, False]


@pytest.mark.parametrize("reuse", ["repair", "exact"])
def test_a_text_that_is_ingested_again_is_forgotten_by_its_source(make_llm, store, reuse):
    llm = make_llm(reuse=reuse, build_misses=True)
    for id, source in [("a1", "x"), ("a2", "y")]:
        for again in (id, id + " again"):
            found = [Document(A, id=again, metadata={"source": source})]
            retriever_of(lambda _, found=found: found).invoke("Who?")
        llm.invoke(rag_prompt(A))
        llm._engine.upkeep.wait_for_builds()
        assert make_llm().forget(source) > 0
        llm.forget(source)
        assert not holds(store, A[:30])


def test_pruning_reaches_a_chunk_that_waits_to_be_built(make_llm, store, monkeypatch):
    monkeypatch.setattr(background, "PAUSE_S", PATIENCE_S)
    retriever = retriever_of(lambda _: documents(a=A))
    (llm := make_llm(build_misses=True)).prebuild([B])
    retriever.invoke("Who?")
    llm.invoke(rag_prompt(A))
    assert llm.prebuild([B], prune=True).pruned == 1
    assert not holds(store, '"a"')


def test_an_id_that_was_only_retrieved_can_be_forgotten_by_another_process(make_llm):
    (llm := make_llm(build_misses=True)).prebuild(documents(old=A))
    (retriever_of(lambda _: documents(new=A)) | (lambda _: rag_prompt(A)) | llm).invoke("Why?")
    assert make_llm().forget("new") == 1


def test_llama_index_stores_what_its_own_engine_retrieves(make_llama, index):
    llm = make_llama(build_misses=True)
    with collect_reports() as reports:
        for _ in range(2):
            index.as_query_engine(llm=llm).query("Why?")
            llm._engine.upkeep.wait_for_builds()
    assert [[it.hit for it in each.chunks] for each in reports] == [[False] * 2, [True] * 2]


def test_a_build_leaves_room_on_the_disk_of_the_default_store(make_llm, monkeypatch):
    monkeypatch.setattr(files, "KEEP_FREE_BYTES", 2**60)
    with pytest.raises(PrefetchRagError, match="of the disk would be free"):
        make_llm(store=None).prebuild([f"{A} {uuid.uuid4()}"])
    assert make_llm().prebuild([A]).built == 1


def test_the_estimate_before_the_quick_fit_is_a_close_upper_bound(make_llm, store):
    llm = make_llm(tiny_model(head_dim=64))
    chunks = [Chunk.of(row["text"][: 200 + 20 * at]) for at, row in enumerate(ROWS[:12])]
    size, _ = llm._engine.upkeep.estimate(chunks)
    assert not entries(store)
    llm.prebuild(it.text for it in chunks)
    assert 1 <= size / sum(it.stat().st_size for it in entries(store)) < 1.3


def test_index_refuses_a_build_that_cannot_fit(cli, tiny_folder, tmp_path, monkeypatch):
    (file := tmp_path / "notes.txt").write_text(LONG)
    monkeypatch.setattr(indexing, "free_disk", lambda _: 1000)
    code, _, error = cli("index", file, "--index", tmp_path / "index", "--model", tiny_folder)
    assert (code, "MB free" in error, (tmp_path / "index").exists()) == (1, True, False)
