"""Chunks that reach the prompt escaped, split or cut."""

import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag.reuse.matching.rewritten import Haystack
from tests.helpers import ask, documents, hits, rag_prompt, retriever_of
from tests.tiny import ROWS, B, ids_of, stock_text, tiny_model, tiny_tokenizer

QUESTION = "What was the total?"
LINES = ROWS[0]["text"].replace(". ", '. "So" it\'s said.\n')
DENSE = "\n".join(f'{word} & "the rest of it, as before"' for word in B.split()[:20])
REWRITES = {
    "repr": lambda text: str([Document(text)]),
    "json": json.dumps,
    "html": html.escape,
    "split": lambda text: f"Source 1:\n{text[:400]}\n\nSource 2:\n{text[350:]}",
    "tail cut": lambda text: text[:500],
}


@pytest.fixture
def asked(make_llm):
    """The answer to a prompt, after a retrieval of one stored text."""

    def answer(stored, shown, is_built=True, **options):
        retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=stored)))
        llm = make_llm(retriever=retriever, prefetch={"mode": "off"}, **options)
        llm.prebuild(retriever.invoke(QUESTION)[:is_built])
        return *ask(llm, rag_prompt(shown)), llm

    return answer


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_the_runs_that_still_match_are_reused_and_the_prompt_is_unchanged(asked, rewrite):
    shown = rewrite(LINES)
    report = asked(LINES, shown, repair_share=0)[1]
    assert [chunk.id for chunk in report.chunks] == ["a"]
    assert report.reused_tokens > 0.65 * min(len(ids_of(LINES)), len(ids_of(shown)))
    expected = stock_text(tiny_model(), tiny_tokenizer(), rag_prompt(shown), 12)
    assert asked(LINES, shown, repair_share=1)[0] == expected


@pytest.mark.parametrize(
    ("stored", "shown", "advice"),
    [
        (DENSE, html.escape(DENSE), "{{{context}}}"),
        (LINES, LINES[300:], "words were cut"),
        (LINES, LINES.replace("Verrin", "[NAME]"), "words were cut"),
    ],
)
def test_what_cannot_be_reused_is_a_miss_that_says_what_to_change(asked, stored, shown, advice):
    (chunk,) = asked(stored, shown)[1].chunks
    assert (chunk.hit, advice in chunk.reason) == (False, True)


def test_no_kv_is_used_that_has_read_a_redacted_figure(asked):
    report = asked(LINES, LINES.replace("847", "***"), repair_share=0)[1]
    assert 0 < report.reused_tokens <= len(ids_of(LINES[: LINES.index("847")]))


@pytest.mark.parametrize(
    ("secret", "mask"),
    [("A", "[REDACTED]"), ("5", "<NUM_15>"), ("5", "15"), ("not", "[annotation]"), ("(+)", "(*)")],
)
def test_a_mask_that_holds_the_secrets_letters_is_still_a_cut(secret, mask):
    found = Haystack(f"{B} {mask} {LINES}", []).claim(f"{B} {secret} {LINES}")
    assert [piece.offset for piece in found.pieces] == [0]


def test_the_latest_results_count_only_if_they_are_all_there(asked):
    llm = asked(LINES, "")[2]
    assert hits(ask(llm, json.dumps(LINES))[1]) == [("a", True)]
    assert hits(ask(llm, LINES.replace("2025, when", "2031, when"))[1]) == []


def test_a_rewritten_miss_is_stored_as_it_was_retrieved(asked):
    _, report, llm = asked(LINES, json.dumps(LINES), is_built=False, build_misses=True)
    llm._engine.upkeep.wait_for_builds()
    assert (hits(report), llm.prebuild(LINES).already_stored) == ([("a", False)], 1)


def test_a_quoted_sentence_is_no_chunk_and_a_prompt_without_any_gets_a_note(asked):
    report = asked(LINES, f"{LINES[:90]} {B} {B}")[1]
    assert report.chunks == []
    assert "no chunk that was retrieved" in report.notes[0]


@given(
    st.lists(st.tuples(st.integers(0, 800), st.integers(0, 40), st.text(max_size=9)), max_size=6)
)
def test_every_usable_piece_stands_in_the_prompt_in_order(edits):
    shown = LINES
    for at, length, insert in edits:
        shown = shown[:at] + insert + shown[at + length :]
    prompt = f"{B} {shown} {B}"
    found, end = Haystack(prompt, []).claim(LINES), 0
    for at, offset, length in found.pieces:
        assert at >= end
        assert prompt[found.start + at :][:length] == LINES[offset : offset + length]
        end = at + length
    assert edits or found.pieces == [(0, 0, len(LINES))]
