"""Codecs, caps, background builds, failing disks and other processes."""

import errno
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchRagError
from prefetch_rag.store.folder import Store
from prefetch_rag.store.inspection import verify
from prefetch_rag.util import files
from tests.helpers import PATIENCE_S, ask, documents, entries, hits, rag_prompt, retriever_of
from tests.seams import runtime_of
from tests.tiny import ROWS, A, B, C, Steps, ids_of, stock_text, tiny_model, tiny_tokenizer


@pytest.fixture
def make_learner(make_llm):
    """An LLM that builds what it misses, and has just been told of A and B."""

    def make(model=None, **options):
        retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A, b=B)))
        retriever.invoke("Why?")
        settings = {"build_misses": True, "prefetch": {"mode": "off"}} | options
        return make_llm(model, retriever=retriever, **settings)

    return make


def test_compact_entries_are_small_and_any_llm_reads_any_codec(make_llm, store):
    model, sizes, text = tiny_model(head_dim=64, num_hidden_layers=8), {}, ROWS[0]["text"]
    for codec in ("lossless", "int8", "compact"):
        assert make_llm(model, codec=codec).prebuild(documents(a=text)).built == 1
        (entry,) = entries(store)
        sizes[codec] = entry.stat().st_size
        assert hits(ask(make_llm(model), rag_prompt(text))[1]) == [("a", True)]
    assert sizes["lossless"] > 3.8 * sizes["int8"]
    assert sizes["lossless"] > 6.4 * sizes["compact"]


def test_the_disk_cap_evicts_the_least_recently_used(make_llm, store):
    make_llm().prebuild(documents(a=A, b=B))
    cap = 1.35 * sum(entry.stat().st_size for entry in entries(store))
    llm = make_llm(disk_cap_mb=cap / 2**20)
    llm.invoke(rag_prompt(A))
    assert llm.prebuild(documents(c=C)).evicted == 1
    assert hits(ask(llm, rag_prompt(A, B, C))[1]) == [("a", True), ("c", True)]

    llm.prebuild(row["text"][:260] for row in ROWS)
    assert 0 < sum(entry.stat().st_size for entry in entries(store)) <= cap


def test_the_memory_cap_holds_and_changes_no_answer(make_llm, store):
    llms = roomy, tight = make_llm(), make_llm(memory_cap_mb=0.04)
    make_llm(codec="int8").prebuild([A, B, C])
    assert tight.invoke(rag_prompt(A, B, C)).text == roomy.invoke(rag_prompt(A, B, C)).text
    # Damage that leaves a file's size and time alone shows only when it is read again.
    for entry in entries(store):
        stat = entry.stat()
        entry.write_bytes(bytes(stat.st_size))
        os.utime(entry, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    reports = [ask(llm, rag_prompt(C, B, A))[1] for llm in llms]
    in_roomy, in_tight = (sum(chunk.hit for chunk in report.chunks) for report in reports)
    assert 0 < in_tight < in_roomy == 3


@pytest.mark.parametrize("window", [None, 20])
def test_chunks_that_share_a_step_get_the_kv_that_each_gets_alone(make_llm, tmp_path, window):
    model = tiny_model("mistral", sliding_window=window)
    steps, texts = Steps(model), [A, ROWS[0]["text"][:200], B, C]
    alone, together = (make_llm(model, store=tmp_path / x, codec="lossless") for x in "ab")
    for text in texts:
        alone.prebuild([text])
    steps.start()
    report = together.prebuild(iter([*texts, A]))
    assert (report.built, report.already_stored) == (4, 1)
    assert steps.inputs[-1] == [id for text in texts for id in ids_of(text)]
    for first, second in zip(entries(alone.store), entries(together.store), strict=True):
        torch.testing.assert_close(load_file(first), load_file(second), atol=1e-4, rtol=1e-4)


def test_a_bad_document_does_not_cost_those_before_it(make_llm, store):
    with pytest.raises(PrefetchRagError):
        make_llm().prebuild([A, B, 7])
    assert len(entries(store)) == 2


def test_use_alone_fills_the_store_and_mends_it(make_learner, store):
    llm = make_learner()
    for expected in ([False, False], [False, True]):
        assert sorted(chunk.hit for chunk in ask(llm, rag_prompt(A, B))[1].chunks) == expected
        llm._engine.upkeep.wait_for_builds()
        assert hits(ask(llm, rag_prompt(B, A))[1]) == [("b", True), ("a", True)]
        entries(store)[0].write_bytes(b"")


def test_a_build_gives_way_to_a_request_between_two_layers(make_llm):
    model, order = tiny_model(), []
    building, watching = threading.Event(), threading.Event()

    def first_layer_ends(*_):
        if watching.is_set() and not building.is_set():
            building.set()
            while not worker.should_preempt():
                threading.Event().wait(0.01)

    model.model.layers[0].register_forward_hook(first_layer_ends)
    model.model.layers[1].register_forward_hook(lambda _, args, out: order.append(out.shape[1]))
    llm = make_llm(model, max_new_tokens=1)
    worker = runtime_of(llm).worker
    llm.prebuild([B])
    order.clear()
    watching.set()
    build = threading.Thread(target=llm.prebuild, args=([A],))
    build.start()
    building.wait(PATIENCE_S)
    _, report = ask(llm, "Why?")
    build.join()
    assert order[0] == report.prompt_tokens < order[1]

    interrupted = entries(llm.store)
    before = [entry.read_bytes()[-2000:] for entry in interrupted]
    for entry in interrupted:
        entry.unlink()
    for text in (A, B):
        llm.prebuild([text])
    assert [entry.read_bytes()[-2000:] for entry in interrupted] == before


@pytest.mark.parametrize("moment", ["waiting", "being built"])
def test_a_chunk_that_is_forgotten_before_its_build_ends_is_not_stored(make_learner, store, moment):
    model = tiny_model()
    steps = Steps(model)
    llm, other = make_learner(model, max_new_tokens=1), make_learner(build_misses=False)
    llm.prebuild([C])
    steps.start(lambda number: number == 2 and other.forget(["a"]))
    llm.invoke(rag_prompt(A))
    if moment == "waiting":
        other.forget(["a"])
    llm._engine.upkeep.wait_for_builds()
    assert len(entries(store)) == 1


@pytest.mark.parametrize("reuse", ["repair", "exact"])
def test_a_running_call_does_not_undo_forget(make_learner, store, reuse):
    llm = make_learner(reuse=reuse, drafts=False)
    stream = llm.stream(rag_prompt(A))
    next(stream)
    llm.forget(["a"])
    *_, last = stream
    assert "`forget` ran" in last.response_metadata["prefetch_rag"]["notes"][0]
    left = {path.relative_to(store).parts[1] for path in store.rglob("*") if path.is_file()}
    assert left == {"last-forget", "forgotten"}


@pytest.mark.parametrize("reuse", ["repair", "exact"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_fails_no_answer(make_learner, monkeypatch, store, code, reuse):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    model = tiny_model()
    llm = make_learner(model, reuse=reuse)
    monkeypatch.setattr(os, "fsync", refuse)
    text, report = ask(llm, rag_prompt(A))
    assert text == stock_text(model, tiny_tokenizer(), rag_prompt(A), 12)
    assert os.strerror(code) in report.notes[0]
    with pytest.raises(PrefetchRagError, match=os.strerror(code)):
        llm.prebuild([A])
    assert not any(path.is_file() for path in store.rglob("*"))


def test_background_builds_leave_room_on_the_disk_and_say_so(make_learner, monkeypatch, store):
    monkeypatch.setattr(files, "KEEP_FREE_BYTES", 2**60)
    llm = make_learner()
    llm.invoke(rag_prompt(A))
    llm._engine.upkeep.wait_for_builds()
    assert "of the disk would be free" in ask(llm, rag_prompt(A))[1].notes[0]
    llm._engine.upkeep.wait_for_builds()
    assert entries(store) == []


BUILD = """
import os, signal, sys
from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Settings
from prefetch_rag.engine.facade import Engine
from tests.tiny import ROWS, tiny_model, tiny_tokenizer

def chunks():
    for number, row in enumerate(ROWS):
        if number == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        yield Chunk.of(row["text"], row["id"])

settings = Settings(model=tiny_model(), tokenizer=tiny_tokenizer(), store=sys.argv[1])
Engine(settings).upkeep.prebuild(chunks())
"""


def test_processes_build_one_store_at_once_and_a_killed_build_resumes(make_llm, store):
    llm = make_llm()
    llm.prebuild(documents(a=A))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    builders = [
        subprocess.Popen([sys.executable, "-c", BUILD, store, str(dies_at)], env=environment)
        for dies_at in (20, 30)
    ]
    prompt, seen = rag_prompt(A, ROWS[9]["text"]), []
    while not seen or any(builder.poll() is None for builder in builders):
        seen.append([hit for _, hit in hits(ask(llm, prompt, max_new_tokens=1)[1])])
        threading.Event().wait(0.2)
    # The second chunk is unknown until it is whole, and never a miss.
    assert all(each in ([True], [True, True]) for each in seen)
    assert [hit for _, hit in hits(ask(llm, prompt)[1])] == [True, True]
    assert [builder.returncode for builder in builders] == [-signal.SIGKILL] * 2

    report = llm.prebuild(row["text"] for row in ROWS)
    assert 25 <= report.already_stored == len(ROWS) - report.built < 30  # but for the last batch
    assert [
        problem for model_store in Store(store).model_folders() for problem in verify(model_store)
    ] == []
