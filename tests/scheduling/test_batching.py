"""Calls that share steps, and the caps on them. A gate lines them up, so nothing is timed."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document

from langchain_prefetch_rag import PredictivePrefetchTextLLM
from prefetch_rag import BusyError, PrefetchRagError, collect_reports
from prefetch_rag.engine import answer
from prefetch_rag.scheduling import scheduler
from prefetch_rag.scheduling.worker import Priority
from prefetch_rag.util import threads
from tests.helpers import PATIENCE_S, ask, rag_prompt, retriever_of, until
from tests.model.backends.test_kernels import bf16_model
from tests.model.test_families import reference
from tests.seams import runtime_of, unprobed, watch_steps
from tests.tiny import A, B, C, ids_of, scripted_model, stock_text, tiny_tokenizer

PROMPTS = [rag_prompt(A, B), "Why?", rag_prompt(C), rag_prompt(C, A, B), A, rag_prompt(B, C)]
ALWAYS_UNSURE = {"mode": "sync", "entropy_threshold": 0, "max_retrievals": 1}


@pytest.fixture
def steps(components):
    """For each step, the number of rows of each call in it."""
    sizes = []
    watch_steps(components, lambda _, parts: sizes.append([len(it.positions) for it in parts]))
    return sizes


@contextmanager
def lined_up(llm, count):
    """The model stands still until this many calls wait for it."""
    worker = runtime_of(llm).worker

    def gate():
        until(lambda: worker.job_count > count)
        yield

    opened = worker.submit(gate(), Priority.ANSWER)
    yield
    opened.result()


def at_once(llm, calls):
    with ThreadPoolExecutor(len(calls)) as pool, lined_up(llm, len(calls)):
        return [pool.submit(ask, llm, prompt, **options) for prompt, options in calls]


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
def test_calls_share_steps_and_each_gets_stocks_answer(make_llm, steps, name):
    model = reference(name)
    llm = make_llm(model, reuse="off")
    calls = [(prompt, {"max_new_tokens": 8 + 3 * n}) for n, prompt in enumerate(PROMPTS)]
    texts = [each.result()[0] for each in at_once(llm, calls)]
    assert texts == [stock_text(model, tiny_tokenizer(), p, o["max_new_tokens"]) for p, o in calls]
    assert max(map(len, steps)) >= 5


@pytest.mark.parametrize("on_kernels", [False, True], ids=["modules", "kernels"])
def test_stored_kv_sampling_and_joins_give_what_they_give_alone(
    make_llm, steps, components, on_kernels
):
    components.backends = tuple(map(unprobed, components.backends))
    options = {"model": bf16_model(), "dtype": None} if on_kernels else {}
    retriever = retriever_of(lambda _: [Document(B, id="b")])
    llm = make_llm(**options, retriever=retriever, prefetch=ALWAYS_UNSURE, memory_cap_mb=0)
    llm.prebuild([A, B, C])

    def account(text, report):
        fetched = [(each.needed_at, each.chunk_ids) for each in report.retrievals]
        return text, report.chunks, report.reused_tokens, report.repaired_tokens, fetched

    calls = [(prompt, {"temperature": n % 2, "seed": n}) for n, prompt in enumerate(PROMPTS)]
    alone = [account(*ask(llm, prompt, **options)) for prompt, options in calls]
    assert [account(*each.result()) for each in at_once(llm, calls)] == alone
    assert max(map(len, steps)) >= 3


@pytest.mark.parametrize("how", ["batch", "abatch", "generate", "agenerate"])
def test_a_frameworks_batch_shares_steps(make_llm, steps, how):
    llm = make_llm(kind=PredictivePrefetchTextLLM, max_new_tokens=30)
    with collect_reports() as reports, lined_up(llm, 3):
        result = getattr(llm, how)(["Who?", "Why?", "When?"])
        if how.startswith("a"):
            asyncio.run(result)
    assert (len(reports), max(map(len, steps))) == (3, 3)


def test_a_long_prompt_is_read_in_small_parts_beside_an_answer(make_llm, steps):
    llm = make_llm(scripted_model(ids_of(" the of the")), drafts=False)
    steps.clear()
    for each in at_once(llm, [("Go", {"max_new_tokens": 200}), (A * 15, {"max_new_tokens": 1})]):
        each.result()
    reading = [sizes for sizes in steps if max(sizes) > 10]
    assert len(reading) > 10
    assert max(map(sum, reading)) <= scheduler.DECODE_ROWS + 10
    assert sum(len(sizes) == 2 for sizes in reading) > len(reading) / 2


def test_a_call_that_waits_for_its_retriever_holds_up_nobody(make_llm):
    asked, answered = threading.Event(), threading.Event()
    llm = make_llm(prefetch=ALWAYS_UNSURE | {"timeout_s": PATIENCE_S})
    waiting = llm.with_retriever(retriever_of(lambda _: [asked.set(), answered.wait()][:0]))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, waiting, "Why?")
        asked.wait(PATIENCE_S)
        assert ask(llm, "Who?")[0] and not first.done()
        answered.set()
        assert first.result()[1].retrievals[0].error is None


def test_a_fault_in_one_calls_rows_ends_that_call_alone(make_llm, components):
    def failing(tokens, _):
        if set(ids_of("\x07")) & set(tokens):
            raise RuntimeError("out of memory")

    watch_steps(components, failing)
    llm = make_llm()
    expected = ask(llm, "Who?")[0]
    sound, poisoned = at_once(llm, [("Who?", {}), ("\x07", {})])
    assert (sound.result()[0], str(poisoned.exception())) == (expected, "out of memory")


@given(st.lists(st.integers(1, 70) | st.integers(1, 3000), min_size=1, max_size=40))
def test_no_call_starves_and_a_step_is_bounded(wanted):
    shares = scheduler.share_rows(wanted, 64)
    assert shares[0] > 0
    assert sum(shares) <= scheduler.MAX_STEP_ROWS + 64
    for share, rows in zip(shares, wanted, strict=True):
        assert share in (0, rows) if rows <= scheduler.DECODE_ROWS else 0 <= share <= 64


def test_a_call_past_max_calls_is_refused_at_once(make_llm):
    llm = make_llm(scripted_model(ids_of(" the of the")), max_calls=1, max_new_tokens=100)
    stream = llm.stream("Go")
    next(stream)
    with collect_reports() as reports, pytest.raises(BusyError, match="max_calls=1"):
        llm.invoke("Who?")
    assert "max_calls" in reports[0].notes[0]
    stream.close()
    assert llm.invoke("Who?").text


def test_calls_wait_for_working_kv_and_one_that_cannot_fit_is_refused(make_llm, steps):
    # A token takes 512 bytes, so there is room for two of these calls.
    llm = make_llm(working_kv_mb=0.125, max_new_tokens=100, reuse="off")
    steps.clear()
    reports = [each.result()[1] for each in at_once(llm, [("Why?", {})] * 5)]
    assert max(map(len, steps)) == 2
    assert sum(report.queued_s > 0 for report in reports) == 3
    with pytest.raises(PrefetchRagError, match=r"needs 0\.2 MB.*working_kv_mb=0\.125"):
        llm.invoke("Why?", max_new_tokens=400)


def test_a_call_that_was_queued_during_forget_stores_nothing(make_llm, store):
    model = scripted_model(ids_of(" the of the"))
    llm = make_llm(model, reuse="exact", working_kv_mb=0.15, max_new_tokens=150)
    stream = llm.stream("Go")
    next(stream)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(ask, llm, A)
        until(runtime_of(llm).scheduler.budget.has_queue)
        llm.forget("a")
        stream.close()
        assert "`forget` ran" in queued.result()[1].notes[0]
    assert not list(store.rglob("prefixes/*/*"))


def test_an_unread_stream_gives_up_its_room_only_when_it_is_wanted(make_llm, monkeypatch):
    monkeypatch.setattr(answer, "UNREAD_S", 0.05)
    llm = make_llm(scripted_model(ids_of(" the of the")), working_kv_mb=0.1, max_new_tokens=150)
    stream = llm.stream("Go")
    next(stream)
    time.sleep(0.2)
    assert all(next(stream).text for _ in range(30))
    monkeypatch.setattr(answer, "UNREAD_S", 1)
    assert llm.invoke("Who?").text
    with pytest.raises(PrefetchRagError, match="was not read"):
        list(stream)


def test_a_retriever_that_never_returns_keeps_a_bounded_number_of_threads(make_llm, monkeypatch):
    monkeypatch.setattr(threads, "MAX_OVERDUE", 2)
    llm, calls, freed = make_llm(prefetch=ALWAYS_UNSURE | {"timeout_s": 0.2}), [], threading.Event()
    is_healed = threading.Event()

    def search(_):
        calls.append(None)
        freed.wait(0 if is_healed.is_set() else None)
        return []

    hung = llm.with_retriever(retriever_of(search))
    errors = []
    for _ in range(4):
        errors.append(ask(hung, "Why?")[1].retrievals[0].error)
        time.sleep(0.1)
    assert len(calls) == 2
    assert "2 earlier calls have not returned" in errors[-1]
    assert not ask(llm.with_retriever(retriever_of(lambda _: [])), "Why?")[1].retrievals[0].error
    monkeypatch.setattr(threads, "MAX_OVERDUE_IN_ALL", 2)
    assert (
        "not called" in ask(llm.with_retriever(retriever_of(search)), "Why?")[1].retrievals[0].error
    )
    is_healed.set()
    monkeypatch.setattr(threads, "TRIAL_EVERY_S", 0)
    assert not ask(hung, "Why?")[1].retrievals[0].error
    monkeypatch.setattr(threads, "TRIAL_EVERY_S", 60)
    assert not ask(hung, "Why?")[1].retrievals[0].error
    freed.set()


def test_ctrl_c_ends_a_process_whose_retriever_never_returns(tiny_folder, store):
    program = f"""
import os, signal, threading
from langchain_core.runnables import RunnableLambda
from langchain_prefetch_rag import PredictivePrefetchLLM

signal.signal(signal.SIGINT, signal.default_int_handler)

def hang(query):
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

PredictivePrefetchLLM(
    model={str(tiny_folder)!r}, store={str(store)!r}, retriever=RunnableLambda(hang),
    dtype="float32", prefetch={ALWAYS_UNSURE | {"timeout_s": 9999}},
).invoke("Why?")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert done.stderr.rstrip().endswith(b"KeyboardInterrupt")
