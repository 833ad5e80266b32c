"""A new model's quick fit is right, shows its progress, and can be cancelled."""

import threading

import numpy as np
import pytest
import torch
from filelock import FileLock
from sklearn.linear_model import Ridge

from prefetch_rag.reuse.calibration import quick_fit, regression, survey
from prefetch_rag.reuse.calibration.quick_fit import as_rows, offset_features, place_features
from prefetch_rag.util import progress
from tests.helpers import PATIENCE_S, until
from tests.tiny import A, B, tiny_model


@pytest.fixture
def new_model(monkeypatch, tmp_path):
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / "cache"))


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize("bias", [0, 300])
def test_the_regression_is_scikit_learns_even_where_keys_have_a_large_bias(bias):
    torch.manual_seed(0)
    stored = torch.randn(2, 2, 2, 600, 4) + bias
    true = stored + 0.5 * (stored - bias).flip(-1) + 0.3 + 0.1 * torch.randn_like(stored)
    features = place_features(range(600), 2, False)
    (moments := regression.Moments()).add(stored, true, features)
    fit = finish(regression.solve(moments, 4))
    fitted = fit.fold(stored) + offset_features(range(600)) @ fit.shifts(2, False)
    ours = as_rows(fitted - stored, 1)

    rows = as_rows(stored, 1)[1, 0].double().numpy()
    rows = (rows - rows.mean(0)) / rows.std(0) / (regression.RIDGE * 600) ** 0.5
    inputs = np.hstack([features.numpy() / regression.PLACE_RIDGE**0.5, rows])
    theirs = Ridge(1, fit_intercept=False).fit(inputs, as_rows(true - stored, 1)[1, 0])
    np.testing.assert_allclose(ours[1, 0], theirs.predict(inputs), atol=2e-3)
    assert not ours[0].any()


def test_a_stored_fit_keeps_its_width(monkeypatch):
    """Stores hold fits of full width for KV that is now fitted head by head."""
    torch.manual_seed(0)
    stored, features = torch.randn(2, 2, 2, 600, 4), place_features(range(600), 2, False)
    true = stored + 0.5 * stored.flip(2)  # only a full matrix sees the other head

    def fitted():
        (moments := regression.Moments()).add(stored, true, features)
        return finish(regression.solve(moments, 4))

    expected = (full := fitted()).fold(stored)
    monkeypatch.setattr(quick_fit, "MAX_FULL_WIDTH", 8)
    assert torch.equal(full.fold(stored), expected)
    assert (expected - true)[1].std() < 0.8 * (fitted().fold(stored) - true)[1].std()


def test_findings_of_another_version_are_not_resumed():
    saved, cpu = survey.Findings(prompts=5).content(), torch.device("cpu")
    assert survey.Findings.of(saved, cpu).prompts == 5
    assert survey.Findings.of(saved._replace(metadata={}), cpu).prompts == 0


def test_a_build_that_waits_for_anothers_fit_says_so_and_can_be_cancelled(make_llm, caplog):
    llm = make_llm()
    (folder := llm._engine._pipeline.chunks.model_store.path).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".calibrating"):
        build = llm.prebuild([A], wait=False)
        until(lambda: "waiting for another build" in caplog.text)
        build.cancel()
        assert build.result(PATIENCE_S).built == 0
    assert llm.prebuild([A]).built == 1


def test_a_cancelled_build_stops_in_the_quick_fit_and_the_next_goes_on(
    make_llm, new_model, monkeypatch
):
    read, began, go = [], threading.Event(), threading.Event()
    read_next = survey.Survey.read_next

    def watched(self):
        read.append(self.findings.prompts)
        began.set()
        go.wait(PATIENCE_S)
        return read_next(self)

    monkeypatch.setattr(survey.Survey, "read_next", watched)
    build = (llm := make_llm()).prebuild([A, B], wait=False)
    began.wait(PATIENCE_S)
    build.cancel()
    go.set()
    assert (build.result(PATIENCE_S).built, read) == (0, [0])
    assert (llm.prebuild([A, B]).built, read) == (2, [*range(len(survey.PROMPTS))])


def test_a_wide_model_is_fitted_head_by_head_from_fewer_prompts(make_llm, new_model, monkeypatch):
    numbers, sample_prompt = [], survey.sample_prompt

    def watched(encoder, number, *more):
        numbers.append(number)
        return sample_prompt(encoder, number, *more)

    monkeypatch.setattr(survey, "sample_prompt", watched)
    llm = make_llm(tiny_model(head_dim=192))
    assert llm.prebuild([A, B]).built == 2
    assert numbers == [0, 4, 5, 6, 7, 8]
    fit = llm._engine._pipeline.chunks.read_quick_fit()
    assert fit.content.tensors["own"].shape == (2, 2, 384, 384)
    assert fit.noise > 0


@pytest.mark.parametrize("wait", [True, False])
def test_a_pipe_sees_the_progress(make_llm, new_model, monkeypatch, capsys, wait):
    monkeypatch.setattr(progress, "FIRST_LINE_S", 0)
    build = make_llm().prebuild([A, B], wait=wait)
    assert (build if wait else build.result(PATIENCE_S)).built == 2
    errors = capsys.readouterr().err
    assert f"Calibrating this model (once): 1 of {len(survey.PROMPTS)}, 0:00:" in errors
    assert ("Storing KV: 1 of 2" in errors) == wait
