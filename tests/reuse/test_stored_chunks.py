"""Stored KV in prompts, on tiny models."""

import pytest
import torch

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import content_hash
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.policy import Candidates, choose_repairs
from prefetch_rag.reuse.repair.query_guided import query_guided
from tests.helpers import ask, documents, hits, rag_prompt, retriever_of, snapshot
from tests.seams import first_layer
from tests.tiny import (
    ROWS,
    A,
    B,
    C,
    Steps,
    chat_ids,
    ids_of,
    stock_text,
    tiny_model,
    tiny_tokenizer,
    with_adapter,
)


def test_use_never_changes_stored_kv(make_llm, store):
    llm = make_llm()
    llm.prebuild([A])
    files = snapshot(store)
    first, other, again = (ask(llm, rag_prompt(A, question=q)) for q in ("Who?", "When?", "Who?"))
    assert first[0] == again[0] != other[0]
    assert not again[1].exact
    assert snapshot(store) == files


@pytest.mark.parametrize("chunks", [(A, B), (B, A)], ids=["A+B", "B+A"])
def test_first_layer_keys_equal_a_plain_prefill_at_the_new_positions(make_llm, steps, chunks):
    model = tiny_model()
    llm = make_llm(model, repair_share=0, max_new_tokens=1, codec="int8")
    llm.prebuild([A, B])
    _, report = ask(llm, rag_prompt(*chunks))
    assert report.reused_tokens >= len(ids_of(A + B)) - 4

    ids = chat_ids(tiny_tokenizer(), rag_prompt(*chunks))
    with torch.no_grad():
        expected = model(torch.tensor([ids])).cache.layers[0].keys[0]
    actual = first_layer(steps, len(ids))[0]
    # Within the rounding of 8 bits.
    torch.testing.assert_close(actual, expected, rtol=0, atol=float(expected.abs().max()) / 100)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (f"{A}\n\nWhy?", ["a"]),
        (f"Why?\n\n{A}", ["a"]),
        (rag_prompt(A, B, A), ["a", "b", "a"]),
        (f"Context{A}and{B}Why?", ["a", "b"]),
        (rag_prompt(f"{C} {A} {C}"), ["a"]),
        (rag_prompt(f"{B} And so on."), ["around-b"]),
    ],
    ids=["first", "last", "twice", "no space", "inside other text", "around a stored chunk"],
)
def test_a_chunk_is_a_hit_wherever_it_stands(make_llm, prompt, expected):
    texts = {"a": A, "b": B, "around-b": f"{B} And so on."}
    llm = make_llm(repair_share=0)
    llm.prebuild(documents(**texts))
    _, report = ask(llm, prompt)
    assert hits(report) == [(id, True) for id in expected]
    assert report.reused_tokens >= sum(len(ids_of(texts[id])) - 4 for id in expected)


def test_a_chunk_inside_a_missed_one_is_still_reused(make_llm):
    outer = f"{C} {A}"
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(outer=outer)))
    llm = make_llm(retriever=retriever, prefetch={"mode": "off"})
    llm.prebuild(documents(a=A))
    retriever.invoke("Why?")
    assert hits(ask(llm, rag_prompt(outer))[1]) == [("outer", False), ("a", True)]


@pytest.mark.parametrize("reuse", ["repair", "exact"])
def test_a_prompt_that_is_cached_whole_gives_the_uncached_answer(make_llm, reuse):
    model = tiny_model()
    llm = make_llm(model, reuse=reuse)
    uncached, _ = ask(llm, rag_prompt(A))
    cached, report = ask(llm, rag_prompt(A))
    assert cached == uncached == stock_text(model, tiny_tokenizer(), rag_prompt(A), 12)
    assert report.reused_tokens == report.prompt_tokens
    assert report.exact


def test_a_shared_opening_is_reused_exactly(make_llm):
    model = tiny_model()
    llm = make_llm(model)
    llm.invoke(rag_prompt(A, B))
    text, report = ask(llm, rag_prompt(A, C))
    assert text == stock_text(model, tiny_tokenizer(), rag_prompt(A, C), 12)
    assert report.reused_tokens > len(ids_of(A))
    assert report.exact


def test_repairing_everything_is_a_full_prefill(make_llm):
    model = tiny_model()
    llm = make_llm(model, repair_share=1)
    llm.prebuild([A, B])
    text, report = ask(llm, rag_prompt(A, B))
    assert text == stock_text(model, tiny_tokenizer(), rag_prompt(A, B), 12)
    assert (report.exact, report.reused_tokens) == (True, 0)


def test_the_report_counts_what_was_really_computed(make_llm, computed):
    llm = make_llm(repair_share=0.2, max_new_tokens=1)
    llm.prebuild([A, B])
    computed.clear()
    _, report = ask(llm, rag_prompt(A, C, B))
    assert report.reused_tokens == len(set(range(report.prompt_tokens)).difference(*computed))
    assert 0 < report.repaired_tokens <= 0.25 * len(ids_of(A + B))


def test_reuse_off_computes_every_token_and_says_why(make_llm):
    model = tiny_model()
    steps = Steps(model)
    llm = make_llm(model, reuse="off", max_new_tokens=1)
    llm.prebuild([A])
    llm.invoke(rag_prompt(A))
    steps.start()
    _, report = ask(llm, rag_prompt(A))
    assert steps.inputs == [chat_ids(tiny_tokenizer(), rag_prompt(A))]
    assert 'reuse="off"' in report.chunks[0].reason


def with_another_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["zzyzx"])
    return tokenizer


@pytest.mark.parametrize(
    "make_pair",
    [
        lambda: ({}, {"model": tiny_model(seed=1)}),
        lambda: ({}, {"model": with_adapter(tiny_model())}),
        lambda: (
            {"model": with_adapter(tiny_model())},
            {"model": with_adapter(tiny_model(), scale=16)},
        ),
        lambda: ({}, {"tokenizer": with_another_token()}),
    ],
    ids=["weights", "an adapter", "an adapter's scale", "tokenizer"],
)
def test_look_alike_models_never_load_each_others_entries(make_llm, make_pair):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A, b=B)))
    shared = {"retriever": retriever, "prefetch": {"mode": "off"}}
    first, second = (make_llm(**options, **shared) for options in make_pair())
    first.prebuild(documents(a=A))
    second.prebuild(documents(b=B))
    retriever.invoke("Why?")
    assert hits(ask(first, rag_prompt(A, B))[1]) == [("a", True), ("b", False)]
    assert hits(ask(second, rag_prompt(A, B))[1]) == [("a", False), ("b", True)]


def test_entries_are_shared_between_compute_dtypes(make_llm):
    model = tiny_model()
    make_llm(model, dtype="bfloat16").prebuild(documents(a=A))
    assert hits(ask(make_llm(model), rag_prompt(A))[1]) == [("a", True)]


def test_edited_text_is_a_miss_and_the_same_text_under_a_new_id_is_a_hit(make_llm):
    edited = A.replace("847", "748")
    now = [*documents(a=edited, renamed=B), *documents(**{"": C})]
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: now))
    llm = make_llm(retriever=retriever, prefetch={"mode": "off"})
    llm.prebuild(documents(a=A, b=B))
    retriever.invoke("Why?")
    _, report = ask(llm, rag_prompt(edited, B, C))
    assert [(chunk.id, chunk.hit, chunk.reason) for chunk in report.chunks] == [
        ("a", False, "its text has changed since it was stored"),
        ("renamed", True, None),
        (content_hash(C), False, "not stored"),
    ]


@pytest.mark.parametrize("topic", ["turbines", "dividend"])
def test_repair_goes_where_the_question_points(topic):
    encoder = PromptEncoder(tiny_tokenizer(), window=10_000)
    text = f"{ROWS[12]['text']} Turbines rust in salt. {ROWS[24]['text']} Dividend paid in May. {B}"
    ids, ends = encoder.encode_text(text)
    candidates = Candidates(encoder, ids, [range(len(ids))], f"what about {topic}")
    chosen = choose_repairs(query_guided, candidates, share=0.1)

    def repaired_near(word):
        return sum(abs(ends[at] - text.index(word)) < 30 for at in chosen)

    assert (repaired_near("Turbines") > repaired_near("Dividend")) == (topic == "turbines")


def test_text_with_several_ids_is_reported_under_the_retrievers_or_none(make_llm):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(x=A, y=A)))
    llm = make_llm(prefetch={"mode": "off"})
    llm.prebuild(documents(mine=A, theirs=A))
    assert hits(ask(llm, rag_prompt(A))[1]) == [(content_hash(A), True)]
    retriever.invoke("Why?")
    bound = llm.with_retriever(retriever.with_config(tags=["tenant"]))
    assert hits(ask(bound, rag_prompt(A, A))[1]) == [("x", True), ("y", True)]


def test_a_changed_setting_takes_effect_and_a_deep_copy_works(make_llm):
    llm = make_llm()
    llm.prebuild([A])
    assert ask(llm.model_copy(update={"reuse": "off"}), rag_prompt(A))[1].exact
    assert not ask(llm.model_copy(deep=True), rag_prompt(A), stream=False)[1].exact
    llm.repair_share = 1
    assert ask(llm, rag_prompt(A))[1].exact


def test_weights_that_changed_under_the_llm_are_refused(make_llm):
    model = tiny_model()
    llm = make_llm(model)
    model.load_state_dict(tiny_model(seed=1).state_dict())
    for call in (llm.invoke, llm.prebuild):
        with pytest.raises(PrefetchRagError, match="weights have changed"):
            call(A)
