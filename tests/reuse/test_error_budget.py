"""Unless the user sets a repair share, each prompt gets the one that keeps its error small."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch_rag.reuse import planning
from prefetch_rag.reuse.calibration.fitter import QuickFitter
from prefetch_rag.reuse.calibration.rehearsal import Rehearsal
from prefetch_rag.reuse.calibration.survey import NOISE_SCALE
from prefetch_rag.reuse.repair.budget import commonality, share_within_budget
from prefetch_rag.reuse.repair.decode_time import DecodeRepair
from prefetch_rag.reuse.repair.policy import RARE_ID
from tests.helpers import ask, rag_prompt
from tests.seams import model_of
from tests.tiny import ROWS, A, B, C, stock_text, tiny_model, tiny_tokenizer

LIKE_A = A.replace("847", "312").replace("Verrin", "Halden")
NEIGHBOURS = [ROWS[0]["text"][at : at + 260].strip() for at in (0, 130, 260)]


@pytest.fixture
def with_noise(make_llm, monkeypatch, tmp_path):
    """Make an LLM whose quick fit has measured this noise, and which holds these chunks."""

    def make(noise, chunks, **options):
        def measure(*_):
            yield None
            return [noise / NOISE_SCALE]

        monkeypatch.setattr(Rehearsal, "deviations", measure)
        monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / f"cache-{noise}"))
        options = {"repair_share": None, "codec": "int8", "memory_cap_mb": 0} | options
        llm = make_llm(store=tmp_path / f"kv-{noise}", **options)
        llm.prebuild(chunks)
        return llm

    return make


def share_of(llm, *chunks):
    report = ask(llm, rag_prompt(*chunks), max_new_tokens=1)[1]
    return report.repaired_tokens / (report.repaired_tokens + report.reused_tokens)


def test_a_noisier_model_and_related_chunks_get_more_repair(with_noise):
    quiet, noisy = (with_noise(it, [A, B, C, *NEIGHBOURS]) for it in (0.001, 0.3))
    assert share_of(quiet, A, B, C) == pytest.approx(0.15, abs=0.01)
    assert share_of(quiet, A, B, C) + 0.05 < share_of(noisy, A, B, C) < share_of(noisy, *NEIGHBOURS)


def test_chunks_behind_the_question_get_more_repair():
    assert share_within_budget(0.3, 0.1, True) > share_within_budget(0.3, 0.1, False) + 0.1


@pytest.mark.parametrize(
    ("noise", "chunks", "why"),
    [
        (0.001, [A, LIKE_A], planning.LOOK_ALIKES),
        (0.001, [A[:60].strip()], planning.SAVES_LITTLE),
        (30, [A, B, C], planning.SAVES_LITTLE),
    ],
    ids=["look-alikes", "a short chunk", "a noisy model"],
)
def test_where_reuse_does_not_pay_the_answer_is_stocks(with_noise, noise, chunks, why):
    llm, prompt = with_noise(noise, chunks), rag_prompt(*chunks)
    text, report = ask(llm, prompt)
    assert text == stock_text(tiny_model(), tiny_tokenizer(), prompt, 12)
    assert (report.exact, report.reused_tokens, report.notes) == (True, 0, [why])
    assert share_of(with_noise(noise, chunks, repair_share=0.5), *chunks) == pytest.approx(
        0.5, abs=0.03
    )


def test_a_long_answer_without_figures_cannot_use_up_what_reuse_saved(with_noise, monkeypatch):
    monkeypatch.setattr(DecodeRepair, "_is_figure", lambda *_: False)
    llm = with_noise(0.15, [A, B, C], max_new_tokens=200, repair_share=0.5)
    early = ask(llm, rag_prompt(A, B, C), max_new_tokens=1)[1].reused_tokens
    assert 0.4 * early <= ask(llm, rag_prompt(A, B, C))[1].reused_tokens < early


def test_the_measured_noise_vanishes_when_every_token_is_repaired(make_llm, monkeypatch, tmp_path):
    usual = QuickFitter(model := model_of(make_llm()), None).result().noise
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr("prefetch_rag.reuse.calibration.rehearsal.REPAIR_SHARE", 1)
    assert QuickFitter(model, None).result().noise < 1e-4 < usual


@given(st.lists(st.integers(RARE_ID, 2 * RARE_ID), min_size=2, max_size=40, unique=True), st.data())
def test_commonality_is_the_share_of_tokens_that_an_earlier_chunk_has(text, data):
    size, repeated = len(text), data.draw(st.integers(0, len(text)))
    second = text[:repeated] + [it + 2 * RARE_ID for it in text[repeated:]]
    runs = [range(size, 2 * size), range(2 * size, 3 * size)]
    found = commonality(second + text + second, runs, first=size)
    assert found == pytest.approx(repeated / (2 * size))
