"""`reuse="exact"`: prefixes on disk. A new LLM object stands for a new process."""

import pytest

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag.store.tensor_file import read_metadata
from tests.helpers import ask, documents, hits, rag_prompt, retriever_of, snapshot
from tests.tiny import EOS, A, B, C, ids_of, scripted_model, stock_text, tiny_model, tiny_tokenizer


def segments(store):
    return sorted(store.rglob("prefixes/*/*.safetensors"))


@pytest.fixture
def fresh(make_llm):
    model = tiny_model()

    def answer(prompt, **options):
        retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A, b=B)))
        retriever.invoke("Why?")
        settings = {"reuse": "exact", "retriever": retriever, "prefetch": {"mode": "off"}}
        text, report = ask(make_llm(model, **settings | options), prompt)
        if "dtype" not in options:
            assert text == stock_text(model, tiny_tokenizer(), prompt, 12)
        return report

    return answer


def test_a_second_question_on_the_same_leading_chunk_reads_it_from_disk(fresh):
    assert fresh(rag_prompt(A, B)).reused_tokens == 0
    report = fresh(rag_prompt(A, C, question="Who else?"))
    assert report.exact
    assert len(ids_of(A)) < report.reused_tokens < len(ids_of(A)) + 30
    assert hits(report) == [("a", True)]


def test_only_the_very_same_tokens_in_the_same_dtype_reach_an_entry(fresh):
    fresh(rag_prompt(A, B))
    assert fresh("So. " + rag_prompt(A, B)).reused_tokens == 0
    assert fresh(rag_prompt(A, B), dtype="bfloat16").reused_tokens == 0


def test_other_modes_write_no_prompt_to_disk(fresh, store):
    for reuse in ("repair", "off"):
        fresh(rag_prompt(A, B), reuse=reuse)
    assert snapshot(store) == {}


def test_the_next_turn_of_a_chat_reuses_the_answer_too(make_llm):
    reply = "Yes, the ferry sails"
    llm = make_llm(scripted_model([*ids_of(reply), EOS]), reuse="exact")
    _, first = ask(llm, A)
    _, second = ask(llm, [("user", A), ("assistant", reply), ("user", "When?")])
    assert second.reused_tokens == first.prompt_tokens + len(ids_of(reply))


def test_a_damaged_segment_is_reported_and_saved_again(fresh, store):
    fresh(rag_prompt(A, B))
    whole = fresh(rag_prompt(A, B)).reused_tokens
    first = min(segments(store), key=lambda path: len(read_metadata(path)["text"]))
    first.write_bytes(first.read_bytes()[:-4] + b"oops")
    report = fresh(rag_prompt(A, B))
    assert (report.reused_tokens, "damaged" in report.notes[0]) == (0, True)
    assert (report := fresh(rag_prompt(A, B))).reused_tokens == whole
    assert report.notes == []


@pytest.mark.parametrize("is_known", [True, False], ids=["retrieved", "stored only later"])
def test_forget_removes_the_prefixes_that_hold_the_chunk_and_no_others(
    fresh, make_llm, store, is_known
):
    options = {} if is_known else {"retriever": None}
    fresh(rag_prompt(A, B, C), **options)
    unrelated = rag_prompt(A, B[0] + C)
    fresh(unrelated, **options)
    whole = fresh(unrelated, **options).reused_tokens
    llm = make_llm()
    if not is_known:
        llm.prebuild(documents(b=B))
    assert llm.forget(["b"]) > 1
    assert fresh(unrelated, **options).reused_tokens == whole
    assert not any(B[:20].encode() in path.read_bytes() for path in snapshot(store))
    assert len(ids_of(A)) < fresh(rag_prompt(A, B, C)).reused_tokens < len(ids_of(A)) + 30
