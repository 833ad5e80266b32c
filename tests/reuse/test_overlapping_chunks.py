"""Neighbours that share text, and the lines that pipelines put between chunks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_text_splitters import RecursiveCharacterTextSplitter

from prefetch_rag.reuse.repair.look_alikes import MIN_OVERLAP_CHARACTERS, overlap
from tests.helpers import ask, faults, rag_prompt
from tests.tiny import ROWS, A, B, C, ids_of

NEIGHBOURS = RecursiveCharacterTextSplitter(chunk_size=300, chunk_overlap=150).split_text(
    ROWS[0]["text"]
)[:3]
SOURCE = "Source: {'source': 'docs/reports/annual/2024/verrin-tidal-power.md', 'page': 12}\n"


@pytest.mark.parametrize(
    "chunks",
    [NEIGHBOURS, NEIGHBOURS[::-1], [A, B, A]],
    ids=["in order", "reversed", "a copy"],
)
def test_overlap_is_no_reason_to_compute_a_chunk_again(make_llm, chunks):
    llm = make_llm(repair_share=None, max_new_tokens=1)
    llm.prebuild(chunks)
    _, report = ask(llm, rag_prompt(*chunks))
    assert faults(report) == []
    assert 0 < report.repaired_tokens < 1.5 * report.reused_tokens


def test_metadata_lines_cost_the_chunks_behind_them_nothing(make_llm):
    llm = make_llm(repair_share=None, max_new_tokens=1)
    llm.prebuild([A, B, C])
    _, report = ask(llm, rag_prompt(*(f"{SOURCE}Content: {each}" for each in (A, B, C))))
    assert faults(report) == []
    assert report.reused_tokens + report.repaired_tokens >= 0.9 * len(ids_of(A + B + C))


words = st.text("abcdefghijklmnopqrstuvwxyz ", max_size=60)


@given(words, words, words)
def test_what_is_found_ends_one_text_and_begins_the_other(before, shared, after):
    first, second = before + shared, shared + after
    assert first.endswith(second[: overlap(first, second)])


@given(words, st.lists(st.characters(), min_size=MIN_OVERLAP_CHARACTERS, unique=True), words)
def test_an_overlap_is_found_whole(before, letters, after):
    shared = "".join(letters)
    assert overlap(before + shared, shared + after) >= len(shared)
