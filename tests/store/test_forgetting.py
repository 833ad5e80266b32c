"""What is deleted stays deleted, until a later retrieval or `prebuild` brings it again."""

import errno
import os
import tempfile
import threading

import pytest
from langchain_core.documents import Document

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag.chunk import Chunk
from prefetch_rag.reuse.building import background
from prefetch_rag.store import deletions, remote_store
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from tests.helpers import PATIENCE_S, ask, entries, holds, rag_prompt, retriever_of, until
from tests.tiny import ROWS, A, B, C

SECRET = "The budget is 73 million dollars."
TEXT = f"{ROWS[0]['text'][:300]} {SECRET} {ROWS[1]['text'][:100]}".strip()
FALCON = Document(TEXT, id="falcon-7", metadata={"source": "falcon.pdf"})
OTHER = Document(B, id="other")
TRACES = (TEXT[:40], SECRET, "falcon", ChunkKey.of(TEXT).digest)


@pytest.fixture
def found():
    return [OTHER, FALCON]


@pytest.fixture
def make_reader(make_llm, found, monkeypatch):
    """An LLM that stores what it misses, with a retriever that returns `found`."""
    monkeypatch.setattr(background, "PAUSE_S", 0)

    def make(**options):
        retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: list(found)))
        quick = {"prefetch": {"mode": "off"}, "max_new_tokens": 2, "codec": "int8"}
        return make_llm(retriever=retriever, build_misses=True, **quick | options)

    return make


def chat(llm, shown, turns):
    history = [("user", rag_prompt(B, shown)), *[("assistant", "Ten."), ("user", "Why?")] * turns]
    report = ask(llm, history)[1]
    llm._engine.upkeep.wait_for_builds()
    return report


def traces(folder):
    names = " ".join(map(str, folder.rglob("*")))
    return [each for each in TRACES if holds(folder, each) or each in names]


@pytest.mark.parametrize("reuse", ["repair", "exact"])
def test_a_chat_does_not_write_back_what_was_deleted(make_reader, store, found, reuse):
    llm, other = make_reader(reuse=reuse), make_reader()
    for delete, shown in [
        (lambda: llm.forget("falcon-7"), TEXT),
        (lambda: other.forget("falcon.pdf"), TEXT.replace(SECRET, "[REDACTED]")),
        (lambda: other.prebuild([OTHER], prune=True), TEXT),
    ]:
        llm.retriever.invoke("What was the total?")
        chat(llm, shown, 0)
        assert holds(store, TEXT[:40]) and holds(store, "falcon-7")
        delete()
        chat(llm, shown, 1)
        assert (traces(store), holds(store, B[:40])) == ([], True)


def test_a_chat_that_goes_on_in_a_new_process_saves_nothing_deleted(make_llm, store):
    make_llm(codec="int8").prebuild([FALCON])
    make_llm().forget("falcon.pdf")
    llm = make_llm(reuse="exact", max_new_tokens=1)
    for shown in (TEXT, TEXT.replace(SECRET, "[REDACTED]")):
        assert "has been deleted" in chat(llm, shown, 1).notes[0]
        assert (traces(store), holds(store, B[:40])) == ([], True)
    llm.prebuild([FALCON])
    assert not chat(llm, TEXT, 1).notes
    assert any(SECRET.encode() in it.read_bytes() for it in store.rglob("prefixes/*/*"))


def test_a_saved_prompt_that_holds_a_chunk_in_redacted_form_is_deleted(make_llm, store):
    llm = make_llm(reuse="exact", max_new_tokens=1)
    chat(llm, TEXT.replace(SECRET, "[REDACTED]"), 0)
    assert holds(store, TEXT[:40])
    llm.forget(FALCON)
    assert (traces(store), holds(store, B[:40])) == ([], True)


@pytest.mark.parametrize("by", ["id", "prune"])
def test_a_chunk_that_was_retrieved_but_not_yet_stored_is_not_stored(make_reader, store, by):
    llm, other = make_reader(), make_reader()
    llm.retriever.invoke("What was the total?")
    other.forget("falcon-7") if by == "id" else other.prebuild([OTHER], prune=True)
    chat(llm, TEXT, 0)
    assert (traces(store), len(entries(store))) == ([], 1)


def test_another_machine_drops_its_copies_and_writes_none_back(
    make_reader, store, tmp_path, monkeypatch
):
    def machine(name):
        monkeypatch.setattr(remote_store, "cache_of", lambda _: tmp_path / name)
        return make_reader(store=f"file://{store}")

    llm = machine("first")
    llm.retriever.invoke("What was the total?")
    chat(llm, TEXT, 0)
    chat(other := machine("second"), TEXT, 0)
    assert all(holds(tmp_path / name, "falcon-7") for name in ("first", "second", store))
    other.forget("falcon.pdf")
    llm._engine.upkeep.unload_chunks()
    for entry in entries(tmp_path / "first"):  # so that it misses before it has heard of that
        entry.unlink()
    chat(llm, TEXT, 1)
    assert traces(tmp_path) == []

    llm.retriever.invoke("What was the total?")
    chat(llm, TEXT, 0)
    assert holds(store, SECRET)


def test_another_llms_build_skips_what_is_forgotten_while_it_runs(make_llm, store):
    go = threading.Event()

    def slowly():
        yield Document(A, id="a")
        assert go.wait(PATIENCE_S)
        yield from (FALCON, Document(C, id="c"))

    build = make_llm(codec="int8").prebuild(slowly(), wait=False)
    until(lambda: build.progress.done == 1)
    make_llm().forget(["a", "falcon.pdf"])
    go.set()
    report = build.result(PATIENCE_S)
    assert (report.built, list(report.skipped)) == (1, ["falcon-7"])
    assert (traces(store), holds(store, A[:40]), holds(store, C[:40])) == ([], False, True)


def test_forget_deletes_on_a_disk_that_has_no_room_for_a_file(
    make_reader, store, monkeypatch, caplog
):
    def refuse(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    llm = make_reader()
    llm.retriever.invoke("What was the total?")
    chat(llm, TEXT, 0)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkstemp", refuse)
        assert llm.forget("falcon.pdf") == 1
    assert "other processes may store" in caplog.text
    chat(llm, TEXT, 1)
    assert traces(store) == []


@pytest.mark.parametrize("reuse", ["repair", "exact"])
def test_a_retriever_that_makes_up_ids_does_not_fill_the_store(make_reader, store, found, reuse):
    llm, counts = make_reader(reuse=reuse, max_new_tokens=1), []
    for call in range(12):
        found[:] = [Document(B, id=f"id {call}", metadata={"source": f"source {call}"})]
        llm.retriever.invoke("Who?")
        chat(llm, "", 0)
        counts.append(len(list(store.rglob("*"))))
    assert counts[0] < counts[8] == counts[-1]


def test_tombstones_survive_the_merging_of_their_records(store, monkeypatch):
    monkeypatch.setattr(deletions, "MAX_RECORDS", 4)
    first, second = Store(store), Store(store)
    for number in range(20):
        (first, second)[number % 2].forget([f"id {number}"], [])
    assert len(list(store.rglob("forgotten/*"))) <= 5
    chunks = [Chunk.of(A, f"id {number}") for number in range(21)]
    for each in (first, second, Store(store)):
        assert [each.is_forgotten(chunk, 0) for chunk in chunks] == [True] * 20 + [False]
