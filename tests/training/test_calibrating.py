"""`prefetch-rag calibrate`, and how an LLM finds and uses what it made. On tiny models."""

import re
import shutil

import pytest
import torch

from prefetch_rag import PrefetchRagError
from prefetch_rag.cli.calibrating import calibrate_model
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.calibration import folder as calibration_folder
from prefetch_rag.reuse.calibration import survey
from prefetch_rag.reuse.calibration.fitter import QuickFitter, StoppedError
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.store.tensor_file import (
    TensorFile,
    read_metadata,
    read_tensor_file,
    write_tensor_file,
)
from prefetch_rag.training.reuse import run
from prefetch_rag.training.reuse.examples import Teacher
from prefetch_rag.training.reuse.prompts import Context
from prefetch_rag.training.reuse.student import Student
from tests.helpers import ask, entries, hits, rag_prompt
from tests.model.test_families import MOVABLE, reference
from tests.seams import model_of
from tests.tiny import ROWS, A, B, C, stock_text, tiny_model, tiny_tokenizer

PROMPT = rag_prompt(A, B, C)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module", autouse=True)
def few_examples():
    """The examples are limited by their number here, and never by the clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "MAX_EXAMPLES", 4)
        patch.setattr(run, "MAX_HELD_OUT", 1)
        yield


@pytest.fixture(scope="module")
def made(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("calibration")
    assert calibrate_model(str(tiny_folder), None, "", 30, out)
    return out


@pytest.fixture
def corpus_file(tmp_path):
    (path := tmp_path / "corpus.txt").write_text("\n\n".join(it["text"] for it in ROWS), "utf-8")
    return path


def test_without_out_every_later_llm_finds_it(cli, make_llm, store, tiny_folder, corpus_file):
    make_llm().prebuild([A, B, C])
    status, printed, errors = cli("calibrate", "--model", tiny_folder, "--corpus", corpus_file)
    assert status == 0, errors
    assert float(re.search(r"was fitted: .* KL of ([\d.]+)", printed)[1]) < 0.003
    make_llm().prebuild([ROWS[0]["text"]])
    kinds = sorted(read_metadata(each)["transform"].partition("-")[0] for each in entries(store))
    assert kinds == ["fitted"] * 3 + ["learned"]
    report = ask(make_llm(), rag_prompt(A, ROWS[0]["text"]))[1]
    assert [hit for _, hit in hits(report)] == [True] * 2


def test_a_second_run_that_is_no_better_keeps_the_codec(cli, tiny_folder, made, tmp_path):
    out = shutil.copytree(made, tmp_path / "again")
    status, printed, _ = cli("calibrate", "--model", tiny_folder, "--out", out)
    assert (status, "stays as it was" in printed) == (0, True)
    before, after = (read_tensor_file(it / calibration_folder.TRANSFORM) for it in (made, out))
    torch.testing.assert_close(before.tensors, after.tensors, atol=0, rtol=0)


def test_a_killed_run_leaves_no_text_and_resumes(
    cli, tiny_folder, corpus_file, monkeypatch, tmp_path
):
    taught, example, kills = [], Teacher.example, [SystemExit(137)]

    def teaching(teacher, context):
        if taught and kills:
            raise kills.pop()
        if result := example(teacher, context):
            taught.append(repr(context))
        return result

    monkeypatch.setattr(Teacher, "example", teaching)
    command = ("calibrate", "--model", tiny_folder, "--corpus", corpus_file)
    assert cli(*command)[0] == 137
    (left,) = (it for it in (tmp_path / "cache" / "calibrating").rglob("*") if it.stat().st_size)
    tensors, metadata = read_tensor_file(left)
    # No tensor has a row for each token, from which the text could be decoded.
    width = tensors["sums"].shape[-1]
    assert max(size for it in tensors.values() for size in it.shape) == width
    assert list(metadata) == ["next"]
    status, _, errors = cli(*command)
    assert not left.exists()
    assert (status, "Resuming" in errors) == (0, True)
    assert len(set(taught)) == len(taught) > 1


def test_too_little_time_is_an_error_that_says_how_to_go_on(cli, tiny_folder):
    for prompts in (1, 2):
        status, _, errors = cli("calibrate", "--model", tiny_folder, "--minutes", 1e-9)
        assert status == 1
        assert f"has read {prompts} of {len(survey.PROMPTS)} prompts. Run it again" in errors


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "inf"])
def test_a_senseless_budget_is_refused(cli, minutes):
    status, _, errors = cli("calibrate", "--minutes", minutes)
    assert (status, "--minutes" in errors) == (2, True)


def test_a_model_whose_kv_cannot_move_is_refused(cli, tmp_path):
    tiny_model("gpt2", num_key_value_heads=None).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    status, _, errors = cli("calibrate", "--model", tmp_path)
    assert (status, "nothing to calibrate" in errors) == (1, True)


def test_an_interrupted_quick_fit_ends_as_an_unbroken_one(make_llm, monkeypatch, tmp_path):
    def fit():
        return QuickFitter(model_of(make_llm()), None)

    with pytest.raises(StoppedError):
        fit().result(lambda: True)
    resumed = fit().result().content.tensors
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / "another"))
    torch.testing.assert_close(resumed, fit().result().content.tensors, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", MOVABLE)
def test_the_student_scores_as_stock_does_once_nothing_is_stale(make_llm, name):
    model = model_of(make_llm(reference(name)))
    teacher = Teacher(model, QuickFit(TensorFile({}, {"absent": "it is not needed here"})))
    chats = [[Message("user", rag_prompt(A[:99], B[:99], question=it))] for it in ("Who?", "Why?")]
    example = teacher.example(Context([A[:99], B[:99]], ["Who?", "Why?"], chats, False))
    student = Student(reference(name), torch.device("cpu"), model.runtime.rotation)
    rows = []
    with torch.no_grad():
        for prompt, answer in example.tails:
            ids = torch.tensor([example.ids + prompt + answer[:-1]])
            rows.append(reference(name)(ids).logits[0, -len(answer) :].log_softmax(-1))
    expected = torch.cat(rows).gather(1, example.top_ids)
    stale, repaired = (
        student.log_probabilities(it, list(example.kv))[:, :-1]
        for it in (example, example._replace(stored=example.stored._replace(stale=[])))
    )
    assert (repaired - expected).abs().max() < 1e-3 < (stale - expected).abs().max()


@pytest.mark.parametrize("reuse", ["off", "exact", "repair"])
def test_without_stored_kv_the_scores_are_stocks(make_llm, made, reuse):
    model = tiny_model()
    llm = make_llm(model, calibration=made, reuse=reuse)
    llm.prebuild([] if reuse == "repair" else [A, B, C])
    text, report = ask(llm, PROMPT)
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    assert (report.exact, report.calibration) == (True, None)


def test_a_folder_that_cannot_be_used_is_refused_with_its_cause(make_llm, made, tmp_path):
    with pytest.raises(PrefetchRagError, match="wrote none there"):
        make_llm(calibration=tmp_path)
    with pytest.raises(PrefetchRagError, match="made for another model"):
        make_llm(tiny_model(seed=1), calibration=str(made))
    folder = shutil.copytree(made, tmp_path / "later")
    tensors, metadata = read_tensor_file(folder / calibration_folder.QUICK_FIT)
    write_tensor_file(
        folder / calibration_folder.QUICK_FIT, TensorFile(tensors, metadata | {"version": "2"})
    )
    with pytest.raises(PrefetchRagError, match="version '2'"):
        make_llm(calibration=folder)


def test_the_users_damaged_calibration_is_reported_and_left_out(make_llm, made):
    folder = calibration_folder.CalibrationFolder.of_user(model_of(make_llm()).signature).path
    path = shutil.copytree(made, folder) / calibration_folder.QUICK_FIT
    path.write_bytes(path.read_bytes()[:-9])
    llm = make_llm()
    llm.prebuild([A])
    report = ask(llm, PROMPT)[1]
    assert (report.calibration, "was not used" in report.notes[0]) == ("fitted", True)


def test_a_given_calibration_spares_a_new_machine_the_quick_fit(make_llm, made, tmp_path):
    make_llm(calibration=made).prebuild([A])
    assert not list((tmp_path / "cache").glob("calibrations-*/*"))


def test_each_shipped_calibration_is_whole_and_small():
    folders = [
        path.parent for path in calibration_folder.SHIPPED.glob(f"*/{calibration_folder.QUICK_FIT}")
    ]
    assert {each.name for each in folders} == {"SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"}
    for path in folders:
        signature = read_tensor_file(path / calibration_folder.QUICK_FIT).metadata["signature"]
        folder = calibration_folder.CalibrationFolder.shipped(signature)
        assert folder.path == path and not folder.quick_fit().absent_reason
        assert folder.transform().tensors["step"] > 0
        assert sum(each.stat().st_size for each in path.iterdir()) < 20e6
