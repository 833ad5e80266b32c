"""What the quality benchmarks compare with, and the GPU check."""

import pytest
import typer

from benchmarks import cases
from benchmarks.data import Question
from benchmarks.gpu import __main__ as gpu_benchmark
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


def test_the_gpu_benchmark_checks_and_times_the_public_class(capsys):
    with pytest.raises(typer.Exit) as end:
        gpu_benchmark.main(shape="tiny", device="cpu")
    said = capsys.readouterr().out
    assert (end.value.exit_code, said.count("\nok "), said.count("x)")) == (0, 3, 4), said
