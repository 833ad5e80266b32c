"""Fetching in the middle of an answer. With θ = 0, every token is in doubt."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from langchain_core.caches import InMemoryCache

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchConfig, collect_reports
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.prefetch.fetch import IS_FETCHING
from tests.helpers import PATIENCE_S, ask, documents, hits, rag_prompt, retriever_of
from tests.seams import watch_steps
from tests.tiny import (
    EOS,
    A,
    B,
    C,
    Steps,
    chat_ids,
    ids_of,
    scripted_model,
    stock_ids,
    stock_text,
    tiny_model,
    tiny_tokenizer,
)

ONCE = PrefetchConfig(entropy_threshold=0, max_retrievals=1)


def test_a_fetched_chunk_joins_behind_the_last_and_the_answer_is_replayed(make_llm):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    retriever = retriever_of(lambda _: documents(a=A, b=B))
    llm = make_llm(model, retriever=retriever, prefetch=ONCE, repair_share=1)
    llm.prebuild(documents(a=A, b=B))
    text, report = ask(llm, rag_prompt(A))

    first = stock_ids(model, chat_ids(tokenizer, rag_prompt(A)), 1)
    rest = stock_ids(model, chat_ids(tokenizer, rag_prompt(A, B)) + first, 11)
    assert text == tokenizer.decode(first + rest, skip_special_tokens=True).rstrip("\ufffd")
    assert hits(report) == [("a", True), ("b", True)]
    (retrieval,) = report.retrievals
    assert (retrieval.needed_at, retrieval.chunk_ids, retrieval.error) == (1, ["a", "b"], None)
    assert "What was the total?" in retrieval.query


def test_in_a_prompt_without_chunks_they_join_at_the_start_of_the_users_turn(make_llm):
    model = tiny_model()
    llm = make_llm(model, retriever=retriever_of(lambda _: documents(a=A, b=B)), prefetch=ONCE)
    assert llm.invoke("Why?").text == stock_text(model, tiny_tokenizer(), f"{A}\n\n{B}\n\nWhy?", 12)


def broken(_):
    raise ConnectionError("the server is down")


@pytest.mark.parametrize(
    ("search", "error"),
    [
        (broken, "ConnectionError: the server is down"),
        (lambda _: threading.Event().wait(PATIENCE_S), "timed out after 0.5 s"),
        (lambda _: [], None),
    ],
    ids=["raises", "hangs", "returns nothing"],
)
def test_the_answer_goes_on_whatever_the_retriever_does(make_llm, search, error):
    model, config = tiny_model(), ONCE.model_copy(update={"timeout_s": 0.5})
    text, report = ask(make_llm(model, retriever=retriever_of(search), prefetch=config), A)
    assert text == stock_text(model, tiny_tokenizer(), A, 12)
    assert [(each.error, each.chunk_ids) for each in report.retrievals] == [(error, [])]


def test_a_chunk_that_does_not_fit_the_window_is_left_out_and_reported(make_llm):
    model = tiny_model(max_position_embeddings=256)
    retriever = retriever_of(lambda _: documents(long=B * 5, short=C[:40]))
    text, report = ask(make_llm(model, retriever=retriever, prefetch=ONCE), A)
    assert text == stock_text(model, tiny_tokenizer(), f"{C[:40].strip()}\n\n{A}", 12)
    assert "does not fit the window" in report.chunks[0].reason


async def test_cancelling_drops_a_pending_fetch(make_llm):
    asked, release = threading.Event(), threading.Event()
    retriever = retriever_of(lambda _: (asked.set(), release.wait(PATIENCE_S), documents(b=B))[2])
    llm = make_llm(retriever=retriever, prefetch=ONCE.model_copy(update={"timeout_s": 1e6}))
    with collect_reports() as reports:
        task = asyncio.create_task(llm.ainvoke(A))
        await asyncio.to_thread(asked.wait, PATIENCE_S)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    assert ask(llm.with_retriever(None), A)[1].output_tokens == 12
    release.set()
    assert [(report.finish_reason, report.chunks) for report in reports] == [("cancelled", [])]


def test_two_tenants_never_see_each_others_chunks(make_llm):
    both_fetching = threading.Barrier(2, timeout=PATIENCE_S)

    def tenant(**texts):
        inner = retriever_of(lambda _: (both_fetching.wait(), documents(**texts))[1])
        return llm.with_retriever(AsyncPrefetchRetriever(retriever=inner))

    llm = make_llm(prefetch=ONCE)
    llm.prebuild(documents(a=A, b=B))
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda each: ask(each, "Why?"), [tenant(a=A), tenant(b=B)]))
    assert [hits(report) for _, report in answers] == [[("a", True)], [("b", True)]]
    assert ask(llm, "Why?")[1].retrievals == []


@pytest.fixture
def joined_prompt(make_llm, components):
    """The text that the model has read once B has joined."""
    texts = []

    class Noting(Sampler):
        def pick(self, logits, ids):
            texts.append(tiny_tokenizer().decode(ids))
            return super().pick(logits, ids)

    def after(request, stored, told=None):
        inner = retriever_of(lambda _: documents(b=B) if IS_FETCHING.get() else [])
        retriever = AsyncPrefetchRetriever(retriever=inner)
        llm = make_llm(retriever=retriever, prefetch=ONCE, max_new_tokens=2)
        llm.prebuild(stored)
        if told:
            retriever.invoke(told)
        llm.invoke(request)
        return texts[-1]

    components.sampler = Noting
    return after


def test_a_stored_phrase_in_the_question_is_not_where_chunks_join(joined_prompt):
    question = "What was the total revenue in 2020?"
    text = joined_prompt(rag_prompt(A, question=question), [A, "total revenue"])
    assert rag_prompt(A, B, question=question) in text


def test_a_chunk_that_the_question_quotes_is_not_where_chunks_join(joined_prompt):
    question = f'Is "{C}" true?'
    text = joined_prompt(rag_prompt(A, question=question), [A, C], told=question)
    assert rag_prompt(A, B, question=question) in text


def test_chunks_never_join_inside_an_earlier_reply(joined_prompt):
    chat = [("user", "Hello"), ("assistant", f"I read: {A}"), ("user", "Why?")]
    assert f"{A}<|end|><|user|>{B}\n\nWhy?" in joined_prompt(chat, [A])


@pytest.mark.parametrize("message", ["end", "assistant", ""])
def test_chunks_never_join_inside_the_template(joined_prompt, message):
    assert joined_prompt(message, []).startswith(f"<|user|>{B}\n\n{message}<|end|><|assistant|>")


def test_a_retriever_that_calls_its_own_llm_does_not_recurse(make_llm):
    llm = make_llm(prefetch=ONCE.model_copy(update={"timeout_s": PATIENCE_S}))
    llm.retriever = retriever_of(lambda query: documents(b=B + llm.invoke(query).text))
    with collect_reports() as reports:
        llm.invoke("Why?")
    assert [len(report.retrievals) for report in reports] == [0, 1]


def test_an_answer_cache_keeps_tenants_apart(make_llm):
    llm = make_llm(prefetch=ONCE, cache=InMemoryCache())
    first = llm.with_retriever(retriever_of(lambda _: documents(a=A)))
    second = llm.with_retriever(retriever_of(lambda _: documents(b=B)))
    with collect_reports() as reports:
        ids = [ask(each, "Why?")[1].chunks[0].id for each in (first, second, first)]
    assert (ids, len(reports)) == (["a", "b", "a"], 3)


EAGER = PrefetchConfig(eager_start=True, eager_tokens=4, max_retrievals=0, entropy_threshold=99)


def test_an_eager_start_writes_while_it_retrieves_and_joins_at_its_index(make_llm, picked):
    model, tokenizer = tiny_model(), tiny_tokenizer()

    def once_four_are_written(query):
        deadline = time.monotonic() + PATIENCE_S
        while len(picked) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        return documents(a=A) if query == "Why?" and len(picked) == 4 else []

    llm = make_llm(model, retriever=retriever_of(once_four_are_written), prefetch=EAGER)
    _, report = ask(llm, "Why?")
    first = stock_ids(model, chat_ids(tokenizer, "Why?"), 4)
    assert picked == first + stock_ids(model, chat_ids(tokenizer, f"{A}\n\nWhy?") + first, 8)
    assert [(each.fired_at, each.needed_at) for each in report.retrievals] == [(0, 4)]
    assert report.ttft_s < report.first_grounded_s and report.retrievals[0].join_s > 0


@pytest.mark.parametrize(("script", "budget"), [([*ids_of("zq"), EOS], 12), (ids_of("zq|~"), 3)])
def test_an_eager_answer_gets_its_chunks_before_it_ends(make_llm, script, budget):
    retriever = retriever_of(lambda _: documents(a=A))
    llm = make_llm(scripted_model(script), retriever=retriever, prefetch=EAGER)
    report = ask(llm, "Why?", max_new_tokens=budget)[1]
    assert report.retrievals[0].needed_at == 2
    is_grounded = report.output_tokens > 2
    assert (report.first_grounded_s is not None, not report.notes) == (is_grounded, is_grounded)


def test_an_eager_start_asks_the_whole_turn_whatever_was_asked_before(make_llm):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: []))
    retriever.invoke("Who built it?")
    turn = f"Who built it? {A} {B}"
    assert ask(make_llm(retriever=retriever, prefetch=EAGER), turn)[1].retrievals[0].query == turn


def test_an_eager_answer_that_is_stopped_ungrounded_says_so(make_llm):
    retriever = retriever_of(lambda _: documents(a=A))
    llm = make_llm(scripted_model(ids_of("zq|~^`")), retriever=retriever, prefetch=EAGER)
    report = ask(llm, "Why?", stop=["q"])[1]
    assert report.first_grounded_s is None and "eager start" in report.notes[0]


def test_a_prompt_with_chunks_is_not_started_eagerly(make_llm):
    llm = make_llm(retriever=retriever_of(broken), prefetch=EAGER)
    llm.prebuild([A])
    report = ask(llm, rag_prompt(A))[1]
    assert (report.retrievals, report.first_grounded_s) == ([], report.ttft_s)


def test_a_query_is_sent_once_in_an_answer_and_a_chunk_joins_once(make_llm):
    asked = []
    retriever = retriever_of(lambda query: asked.append(query) or documents(a=A))
    config = PrefetchConfig(mode="sync", entropy_threshold=0)
    blank = ids_of(" ")
    model = scripted_model([*blank, *blank])
    with torch.no_grad():
        model.lm_head.weight /= 5  # sure enough to keep to its script, but never quite
    llm = make_llm(model, retriever=retriever, prefetch=config)
    for _ in range(2):
        report = ask(llm, "Why?")[1]
        assert [each.cached for each in report.retrievals] == [False, True]
        assert (report.needs, hits(report)) == ([0, 8], [("a", False)])
    assert asked == ["Why?", "Why?"]


def test_theta_follows_the_rate_and_costs_no_sample_answers(make_llm):
    def theta(**config):
        return ask(llm, "Why?", prefetch=config, max_new_tokens=1)[1].entropy_threshold

    steps = Steps(model := tiny_model())
    llm = make_llm(model, retriever=retriever_of(lambda _: []))
    steps.start()
    assert theta(need_rate=80) < theta(mode="predictive") == 2.5
    assert theta(entropy_threshold=0.25) == 0.25
    assert len(steps.inputs) <= 3


@pytest.mark.parametrize(("mode", "lead"), [("predictive", 1), ("sync", 0)])
def test_a_name_that_a_sure_model_brings_up_fetches_the_chunk_about_it(make_llm, mode, lead):
    found = documents(other=B, about="Qzkvx is a village by the sea.")
    retriever, config = retriever_of(lambda _: found), {"mode": mode, "entropy_threshold": 99}
    llm = make_llm(
        scripted_model([*ids_of("Qzkvx|~^`"), EOS]), retriever=retriever, prefetch=config
    )
    llm.prebuild(documents(a=A))
    with collect_reports() as reports:
        llm.invoke(rag_prompt(A, question="Why?"))
    (report,) = reports
    (fetch,) = report.retrievals
    assert fetch.query.startswith("Qzkvx") and fetch.needed_at - fetch.fired_at == lead
    assert [each.id for each in report.chunks] == ["a", "about"]
    assert "about joined in" in report._repr_html_()


TWO = "What was the company's total revenue? How much does a cabin on the ferry cost?"
FORESEEN = {"mode": "predictive", "max_retrievals": 1, "timeout_s": PATIENCE_S}


@pytest.mark.parametrize("found", [{"c": C, "b": B}, {}], ids=["it joins", "nothing is found"])
@pytest.mark.parametrize("how", [{"repair_share": 1}, {"reuse": "off"}, {"reuse": "exact"}])
def test_a_foreseen_chunk_is_fetched_during_the_prefill_and_no_token_is_read_twice(
    make_llm, components, found, how
):
    model, tokenizer, rows, is_reading = tiny_model(), tiny_tokenizer(), [], threading.Event()
    watch_steps(components, lambda tokens, _: (rows.append(len(tokens)), is_reading.set()))
    inner = retriever_of(lambda _: is_reading.wait(PATIENCE_S) and documents(**found))
    llm = make_llm(model, retriever=inner, prefetch=FORESEEN, **how)
    llm.prebuild(documents(a=A, b=B))
    rows.clear(), is_reading.clear()
    text, report = ask(llm, rag_prompt(A, question=TWO), drafts=False)

    whole = rag_prompt(A, *[B] * bool(found), question=TWO)
    assert text == stock_text(model, tokenizer, whole, 12)
    assert sum(rows) <= len(chat_ids(tokenizer, whole)) + 12
    (fetch,) = report.retrievals
    assert "cabin" in fetch.query and "revenue" not in fetch.query and not fetch.error
    assert (fetch.fired_at, fetch.needed_at, fetch.join_s > 0) == (0, 0, bool(found))
    assert [each.id for each in report.chunks] == ["a", "b"][: 1 + bool(found)]


def test_a_foreseen_fetch_that_adds_nothing_leaves_a_chats_earlier_turns_in_place(make_llm):
    llm = make_llm(retriever=retriever_of(lambda _: []), prefetch=FORESEEN, repair_share=1)
    llm.prebuild([A])
    chat = [("user", rag_prompt(A, question="What was the revenue?"))]
    text, first = ask(llm, chat)
    report = ask(llm, [*chat, ("assistant", text), ("user", TWO)])[1]
    assert report.retrievals[0].needed_at == 0 and report.reused_tokens >= first.prompt_tokens


def test_the_answer_goes_on_if_a_foreseen_fetch_fails(make_llm):
    model, prompt = tiny_model(), rag_prompt(A, question=TWO)
    llm = make_llm(model, retriever=retriever_of(broken), prefetch=FORESEEN, repair_share=1)
    llm.prebuild([A])
    text, report = ask(llm, prompt)
    assert text == stock_text(model, tiny_tokenizer(), prompt, 12)
    assert [each.error for each in report.retrievals] == ["ConnectionError: the server is down"]


def test_a_fetch_that_is_inside_torch_does_not_abort_the_exit():
    program = """
import contextvars, time, torch
from prefetch_rag.prefetch.fetch import Searcher

def embed():
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        torch.ones(200, 200) @ torch.ones(200, 200)

searcher = Searcher(list, contextvars.copy_context())
searcher.in_background(embed)
searcher.in_background(lambda: time.sleep(999))
time.sleep(0.05)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
