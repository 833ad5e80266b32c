"""What the quality benchmarks compare with, and the GPU check."""

import os
import subprocess
import sys

import pytest

from benchmarks import cases
from benchmarks.data import Question
from prefetch_rag.chunk import Chunk
from tests.tiny import A, stock_text, tiny_model, tiny_tokenizer


def test_a_reference_is_stocks_answer_and_is_kept(make_llm, monkeypatch, tmp_path, computed):
    monkeypatch.setattr(cases, "WORK", tmp_path)
    monkeypatch.setattr(cases, "MAX_NEW_TOKENS", 8)
    case = cases.Case("sample", "context first", Question("q", "Who?", []), [Chunk("a", A)])
    engine = make_llm()._engine
    expected = stock_text(tiny_model(), tiny_tokenizer(), case.messages[0].content, 8)
    assert cases.reference(engine, case).text.rstrip("\ufffd") == expected
    computed.clear()
    assert cases.reference(engine, case).text.rstrip("\ufffd") == expected
    assert not computed


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu_with_only_torch_and_transformers(tmp_path):
    absent = [
        "pydantic",
        "xxhash",
        "cachetools",
        "platformdirs",
        "llguidance",
        "accelerate",
        "peft",
    ]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu", "--device=cpu"], env=env, text=True
    )
    assert (said.count("\nok "), said.count("first token")) == (9, 5)
