"""A store that version 0.1.0 wrote, with its tiny model, in `released/`."""

import shutil
from pathlib import Path

import pytest

from langchain_prefetch_rag import PredictivePrefetchLLM
from tests.helpers import ask, hits, rag_prompt
from tests.tiny import A, B, C

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def settings(store):
    shutil.copytree(RELEASED / "store", store)
    return {"model": RELEASED / "model", "store": store, "dtype": "float32", "max_new_tokens": 4}


def test_every_codecs_entry_hits_under_its_id(settings):
    report = ask(PredictivePrefetchLLM(**settings), rag_prompt(C, A, B))[1]
    assert hits(report) == [("lossless", True), ("int8", True), ("compact", True)]


def test_its_exact_prefix_is_restored(settings):
    text, report = ask(PredictivePrefetchLLM(**settings, reuse="exact"), f"{A} Why?")
    assert report.reused_tokens >= 64
    assert text == PredictivePrefetchLLM(**settings, reuse="off").invoke(f"{A} Why?").text
