"""A call may set `reuse`, `repair_share` and `prefetch`, as the constructor does."""

import pytest

from llama_index_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag import PrefetchRagError, collect_reports
from tests.helpers import ask, documents, rag_prompt, retriever_of
from tests.tiny import A, B, stock_text, tiny_model, tiny_tokenizer

PROMPT = rag_prompt(A, B)


def counts(report):
    return report.exact, report.reused_tokens, report.repaired_tokens


@pytest.mark.parametrize("own", ["repair", "off"])
@pytest.mark.parametrize(
    "setting", [{"reuse": "off"}, {"reuse": "exact"}, {"reuse": "repair", "repair_share": 0.5}]
)
def test_a_call_gets_what_the_constructor_would_give(make_llm, own, setting):
    model = tiny_model()
    llm = make_llm(model, reuse=own)
    llm.prebuild([A, B])
    before = counts(ask(llm, rag_prompt(B, A))[1])
    text, report = ask(llm.with_retriever(None), PROMPT, **setting)
    expected_text, expected = ask(make_llm(model, **setting).with_retriever(None), PROMPT)
    assert (text, counts(report)) == (expected_text, counts(expected))
    assert counts(ask(llm.with_retriever(None), rag_prompt(B, A))[1]) == before


@pytest.mark.parametrize("setting", [{"reuse": "off"}, {"reuse": "exact"}, {"repair_share": 1}])
def test_an_exact_call_does_not_continue_a_chats_approximate_kv(make_llm, setting):
    model = tiny_model()
    llm = make_llm(model)
    llm.prebuild([A, B])
    text, report = ask(llm, PROMPT)
    chat = [("user", PROMPT), ("assistant", text), ("user", "Why?")]
    assert not report.exact and ask(llm, chat, **setting)[1].exact
    assert ask(llm, PROMPT, **setting)[0] == stock_text(model, tiny_tokenizer(), PROMPT, 12)


@pytest.mark.parametrize("own", [{}, {"mode": "off"}])
def test_a_call_may_turn_fetching_on_and_off(make_llm, own):
    retriever, fetching = retriever_of(lambda _: documents(b=B)), {"entropy_threshold": 0}
    llm = make_llm(retriever=retriever, prefetch=own)
    assert ask(llm, "Why?", prefetch=fetching)[1].chunks[0].id == "b"
    assert ask(llm, "Why?")[1].retrievals == []
    llm = make_llm(retriever=retriever, prefetch=fetching)
    assert ask(llm, "Why?", prefetch=own)[1].retrievals == []


def test_a_llama_index_call_takes_them_too(make_llm):
    llm = make_llm(kind=PredictivePrefetchLLM)
    llm.prebuild([A, B])
    with collect_reports() as reports:
        llm.complete(PROMPT, reuse="off"), llm.complete(PROMPT)
    assert [report.exact for report in reports] == [True, False]


@pytest.mark.parametrize("bad", [{"reuse": "all"}, {"repair_share": 2}, {"prefetch": {"mod": 1}}])
def test_a_bad_value_is_named(make_llm, bad):
    with pytest.raises(PrefetchRagError, match=next(iter(bad))):
        make_llm().invoke("Why?", **bad)
