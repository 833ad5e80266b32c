"""What earlier releases stored for the tiny model in `released/` still opens and serves."""

import shutil
import tarfile
from pathlib import Path

import pytest

from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag.store.tensor_file import read_metadata
from tests.helpers import ask, entries, hits, rag_prompt
from tests.tiny import A, B, C

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def settings(store):
    shutil.copytree(RELEASED / "store", store)
    return {"model": RELEASED / "model", "store": store, "dtype": "float32", "max_new_tokens": 4}


def test_every_codecs_entry_hits_under_its_id(settings):
    report = ask(PredictivePrefetchLLM(**settings), rag_prompt(C, A, B))[1]
    assert hits(report) == [("lossless", True), ("int8", True), ("compact", True)]
    assert (report.exact, report.calibration) == (False, "fitted")


def test_a_calibration_with_a_learned_correction_and_its_store_still_serve(tmp_path):
    with tarfile.open(RELEASED / "calibrated.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert (tmp_path / "calibration" / "learned.safetensors").exists()
    settings = {"model": RELEASED / "model", "dtype": "float32", "max_new_tokens": 4}
    for store, built in ((tmp_path / "store", 1), (tmp_path / "new", 3)):
        llm = PredictivePrefetchLLM(**settings, store=store, calibration=tmp_path / "calibration")
        assert llm.prebuild([A, B, C]).built == built
        report = ask(llm, rag_prompt(C, A, B))[1]
        assert [hit for _, hit in hits(report)] == [True] * 3
        assert (report.exact, report.notes) == (False, [])
        assert all(read_metadata(it)["transform"].startswith("learned") for it in entries(store))


def test_its_exact_prefix_is_restored(settings):
    text, report = ask(PredictivePrefetchLLM(**settings, reuse="exact"), f"{A} Why?")
    assert report.reused_tokens >= 64
    assert text == PredictivePrefetchLLM(**settings, reuse="off").invoke(f"{A} Why?").text
