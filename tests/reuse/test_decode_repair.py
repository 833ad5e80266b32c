"""Decode-time repair, on tiny models, whose random weights are always uncertain."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.divergence import divergence
from prefetch_rag.model import decoder
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.repair import decode_time
from prefetch_rag.reuse.repair.look_alikes import look_alike_positions
from tests.helpers import ask, documents, faults, rag_prompt, retriever_of
from tests.model.test_families import MOVABLE, reference
from tests.seams import foresee, runtime_of
from tests.tiny import (
    A,
    B,
    C,
    chat_ids,
    ids_of,
    scripted_model,
    stock_ids,
    tiny_model,
    tiny_tokenizer,
)

LIKE_A = A.replace("847", "312").replace("Verrin", "Halden")


def divergence_from_stock(llm, model, prompt):
    ids = chat_ids(tiny_tokenizer(), prompt)
    answer = stock_ids(model, ids, 12)
    with torch.no_grad():
        scores = model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 :]
    return divergence(llm._engine, [Message("user", prompt)], "", scores)


@pytest.mark.parametrize("name", MOVABLE)
def test_a_rows_attention_weights_are_stocks(make_llm, name):
    model, ids = reference(name), ids_of(A)
    runtime = runtime_of(make_llm(model))
    with torch.no_grad(), runtime.tuned_sequence() as sequence:
        layers = model(torch.tensor([ids]), output_attentions=True).attentions
        expected = torch.cat([each[0, :, -3] for each in layers[len(layers) // 2 :]])
        runtime.worker.run(sequence.compute(ids, range(len(ids)), keep=4))
        actual = sequence.attention_weights(len(ids) - 3)
    torch.testing.assert_close(actual, expected.square().mean(0).sqrt()[:-2], atol=1e-5, rtol=1e-3)


def test_it_comes_closer_to_the_full_prefill(make_llm, monkeypatch):
    model = tiny_model()
    llm = make_llm(model, repair_share=0.3)
    llm.prebuild([A, B, C])
    late = divergence_from_stock(llm, model, rag_prompt(A, B, C))
    monkeypatch.setattr(decode_time, "BUDGET", 0)
    assert late < 0.7 * divergence_from_stock(llm, model, rag_prompt(A, B, C))


def test_the_report_counts_it_and_it_keeps_to_its_budget(make_llm, computed):
    llm = make_llm(repair_share=0.2)
    llm.prebuild([A, B])
    computed.clear()
    _, report = ask(llm, rag_prompt(A, B))
    assert report.reused_tokens == len(set(range(report.prompt_tokens)).difference(*computed))
    early = ask(llm, rag_prompt(A, B), max_new_tokens=1)[1].repaired_tokens
    assert early < report.repaired_tokens <= 3 * early
    assert (report.exact, faults(report)) == (False, [])


@pytest.mark.parametrize("chunks", [(A, B, C), (A, B, LIKE_A)], ids=["unlike", "alike"])
def test_drafts_change_no_token_of_it(make_llm, chunks, components, picked):
    whole = foresee(components)
    llm = make_llm(repair_share=0.3, max_new_tokens=60)
    llm.prebuild(chunks)
    plain, undrafted = ask(llm, rag_prompt(*chunks), drafts=False)
    whole += chat_ids(tiny_tokenizer(), rag_prompt(*chunks)) + picked
    text, report = ask(llm, rag_prompt(*chunks))
    assert report.drafted_tokens > 0
    assert (text, report.repaired_tokens) == (plain, undrafted.repaired_tokens)


def test_a_share_of_zero_repairs_nothing(make_llm):
    llm = make_llm(repair_share=0)
    llm.prebuild([A, LIKE_A])
    assert ask(llm, rag_prompt(A, LIKE_A))[1].repaired_tokens == 0


@pytest.mark.parametrize(("first", "waits"), [("7", True), ("x", False), ("\u6f6e", False)])
def test_only_a_figure_keeps_the_first_token_waiting(make_llm, monkeypatch, first, waits):
    llm = make_llm(scripted_model(ids_of(first)[:1]), repair_share=0.3, max_new_tokens=1)
    llm.prebuild([A, B])
    monkeypatch.setattr(decode_time, "FIGURE_ATTENTION", 1)
    sure = ask(llm, rag_prompt(A, B))[1].repaired_tokens
    monkeypatch.setattr(decoder, "entropy", lambda _: 2.0)
    assert (ask(llm, rag_prompt(A, B))[1].repaired_tokens > sure) == waits


@pytest.mark.parametrize(("answer", "is_repaired"), [("zq7", True), ("zq~", False)])
def test_what_a_sure_figure_reads_is_repaired_with_no_budget_left(
    make_llm, monkeypatch, computed, answer, is_repaired
):
    llm = make_llm(scripted_model(ids_of(answer)), repair_share=0.01, max_new_tokens=3)
    llm.prebuild([A, B])
    monkeypatch.setattr(decode_time, "BUDGET", 0)
    computed.clear()
    length = ask(llm, rag_prompt(A, B), max_new_tokens=1)[1].prompt_tokens
    stale = sorted(set(range(length)).difference(*computed))
    source = stale[len(stale) // 2]
    monkeypatch.setattr(decoder.Decoder, "attention_weights", lambda _: torch.eye(length)[source])
    computed.clear()
    assert ask(llm, rag_prompt(A, B))[0] == answer
    repaired = set(stale).intersection(set().union(*computed))
    assert repaired == (set(range(source, source + 5)) & set(stale) if is_repaired else set())


def test_it_follows_a_join_at_once_and_counts_only_the_callers_prompt(make_llm):
    retriever = retriever_of(lambda _: documents(a=A, like=LIKE_A))
    config = {"entropy_threshold": 0, "max_retrievals": 1}
    llm = make_llm(retriever=retriever, prefetch=config, repair_share=0.3, max_new_tokens=2)
    llm.prebuild([A, B, LIKE_A])
    _, report = ask(llm, rag_prompt(B))
    assert report.retrievals[0].chunk_ids == ["a", "like"]
    assert 0 < report.reused_tokens < report.reused_tokens + report.repaired_tokens
    assert report.reused_tokens + report.repaired_tokens <= len(ids_of(B))


@given(st.lists(st.integers(0, 99), min_size=12, max_size=60, unique=True))
def test_a_copy_is_a_look_alike_and_text_of_other_tokens_is_not(text):
    size = len(text)
    runs = [range(start, start + size) for start in (0, size, 2 * size)]
    ids = [*text, *(token + 100 for token in text), *text]
    assert look_alike_positions(ids, runs, set()) == set(runs[2])


def test_a_repair_that_leaves_the_best_token_also_scores_the_one_after(make_llm, monkeypatch):
    answer = ids_of("zq|~^`")
    llm = make_llm(scripted_model(answer), repair_share=0.4, max_new_tokens=len(answer))
    llm.prebuild([A, B, C])
    monkeypatch.setattr(decoder, "entropy", lambda _: 2.0)
    monkeypatch.setattr(decode_time, "STEP_ROWS", 0.1)
    monkeypatch.setattr(decode_time, "MAX_ROUND_TOKENS", 2)
    text, report = ask(llm, rag_prompt(A, B, C))
    # Nothing of this answer is in the prompt, and a repair comes before each token but the first.
    assert (text, report.drafted_tokens) == ("zq|~^`", len(answer) - 2)
