"""What the quality benchmarks compare with, and the GPU check."""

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
