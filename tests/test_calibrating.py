"""`prefetch-rag calibrate`, and how an LLM finds and uses what it made. On tiny models."""

import re
import shutil

import pytest
import torch

from benchmarks.divergence import kl
from prefetch_rag import PrefetchRagError
from prefetch_rag.cli.calibrating import calibrate_model
from prefetch_rag.engine.components import CORRECTIONS
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.calibration import folder as calibration_folder
from prefetch_rag.reuse.calibration import regression
from prefetch_rag.reuse.calibration.drift import Drift
from prefetch_rag.reuse.calibration.quick_fit import OutOfTimeError, QuickFit
from prefetch_rag.reuse.corrections.fitted import FittedCorrection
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
from tests.helpers import ask, entries, faults, hits, rag_prompt
from tests.seams import model_of
from tests.test_families import MOVABLE, reference
from tests.tiny import ROWS, A, B, C, chat_ids, stock_text, tiny_model, tiny_tokenizer

PROMPT = rag_prompt(A, B, C)
# Examples are limited by their size here, and never by the clock.
EXAMPLES_BYTES = 12 * 2**20


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(run, "MAX_EXAMPLES_BYTES", 1)


@pytest.fixture(scope="module")
def made(tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("calibration")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "MAX_EXAMPLES_BYTES", EXAMPLES_BYTES)
        assert calibrate_model(str(tiny_folder), None, "", 30, out)
    return out


def figures(printed):
    return {name: float(it) for name, it in re.findall(r"(before|after) +([\d.]+)", printed)}


@pytest.mark.parametrize("correction", CORRECTIONS[:-1], ids=lambda each: each.__name__)
def test_a_correction_comes_closer_to_stock_than_the_quick_fit(
    make_llm, components, made, scores, correction
):
    model, texts = tiny_model(), [row["text"][:400].strip() for row in ROWS[:24]]
    prompts = [rag_prompt(*texts[start::6]) for start in range(6)]
    with torch.no_grad():
        inputs = (torch.tensor([chat_ids(tiny_tokenizer(), each)]) for each in prompts)
        expected = torch.stack([model(each).logits[0, -1] for each in inputs])
    found = []
    for kind in (correction, FittedCorrection):
        components.corrections = [kind]
        llm = make_llm(model, calibration=made, repair_share=0.15, max_new_tokens=1)
        llm.prebuild(texts)
        scores.clear()
        reports = [ask(llm, each)[1] for each in prompts]
        assert {(each.calibration, *each.notes) for each in reports} == {(kind.name,)}
        found.append(kl(expected, torch.stack(scores)))
    assert found[0] < found[1]


def test_without_out_every_later_llm_finds_it(
    cli, make_llm, store, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(run, "MAX_EXAMPLES_BYTES", EXAMPLES_BYTES)
    for row in ROWS:
        (tmp_path / f"{row['id']}.txt").write_text(row["text"], encoding="utf-8")
    earlier = make_llm()
    earlier.prebuild([A, B, C])
    report = ask(earlier, PROMPT)[1]
    assert report.calibration == "fitted"
    assert "prefetch-rag calibrate --model" in report.notes[0]

    corpus = [each for path in tmp_path.glob("*.txt") for each in ("--corpus", path)]
    status, printed, _ = cli("calibrate", "--model", tiny_folder, *corpus)
    assert (status, "It was kept" in printed) == (0, True)
    assert figures(printed)["after"] < figures(printed)["before"]
    report = ask(make_llm(), PROMPT)[1]
    assert (report.calibration, report.notes) == ("learned", [])
    assert [hit for _, hit in hits(report)] == [True] * 3

    assert float(re.search(r"was fitted: .* KL of ([\d.]+)", printed)[1]) < 0.003
    make_llm().prebuild([ROWS[0]["text"]])
    kinds = sorted(read_metadata(each)["transform"].partition("-")[0] for each in entries(store))
    assert kinds == ["fitted"] * 3 + ["learned"]
    assert [hit for _, hit in hits(ask(make_llm(), rag_prompt(A, ROWS[0]["text"]))[1])] == [
        True
    ] * 2


def test_a_result_that_is_no_better_is_not_kept(cli, make_llm, tiny_folder, monkeypatch):
    monkeypatch.setattr(run, "RATE", 100)
    status, printed, _ = cli("calibrate", "--model", tiny_folder)
    assert (status, "no better" in printed) == (0, True)
    assert figures(printed)["after"] > figures(printed)["before"]
    llm = make_llm()
    llm.prebuild([A])
    assert ask(llm, PROMPT)[1].calibration == "fitted"


def test_a_killed_run_resumes_with_the_examples_that_it_had(cli, tiny_folder, monkeypatch):
    taught, example, kills = [], Teacher.example, [SystemExit(137)]

    def teaching(teacher, context):
        if taught and kills:
            raise kills.pop()
        if result := example(teacher, context):
            taught.append(repr(context))
        return result

    monkeypatch.setattr(Teacher, "example", teaching)
    assert cli("calibrate", "--model", tiny_folder)[0] == 137
    status, _, errors = cli("calibrate", "--model", tiny_folder)
    assert (status, "Resuming" in errors) == (0, True)
    assert len(set(taught)) == len(taught) > 1


def test_too_little_time_is_an_error_that_says_how_to_go_on(cli, tiny_folder):
    for topics in (1, 2):
        status, _, errors = cli("calibrate", "--model", tiny_folder, "--minutes", 1e-9)
        assert status == 1
        assert f"has read {topics} of {regression.TOPICS} topics. Run it again" in errors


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
        return QuickFit(model_of(make_llm()), None)

    with pytest.raises(OutOfTimeError):
        fit().result(deadline=0)
    resumed = fit().result().content.tensors
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path / "another"))
    torch.testing.assert_close(resumed, fit().result().content.tensors, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("name", MOVABLE)
def test_the_student_scores_as_the_teacher_does_on_the_true_kv(make_llm, name):
    model = model_of(make_llm(reference(name)))
    teacher = Teacher(model, Drift(TensorFile({}, {"absent": "it is not needed here"})))
    chats = [[Message("user", rag_prompt(A[:99], B[:99], question=it))] for it in ("Who?", "Why?")]
    example = teacher.example(Context([A[:99], B[:99]], ["Who?", "Why?"], chats, False))
    student = Student(reference(name), torch.device("cpu"), model.runtime.rotation)
    true, stored = (student.divergence(example, list(it)) for it in (example.true, example.stored))
    assert true.abs().max() < 1e-4 < stored.max()
    repaired = student.log_probabilities(
        example, list(example.stored), None, range(len(example.ids))
    )
    expected = student.log_probabilities(example, list(example.true))
    torch.testing.assert_close(repaired, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("reuse", ["off", "exact", "repair"])
def test_without_stored_kv_the_scores_are_stocks(make_llm, made, reuse):
    model = tiny_model()
    llm = make_llm(model, calibration=made, reuse=reuse)
    llm.prebuild([] if reuse == "repair" else [A, B, C])
    text, report = ask(llm, PROMPT)
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    assert (report.exact, report.calibration) == (True, None)


def test_the_share_is_the_calibrations_unless_one_is_given(make_llm, made, tmp_path):
    folder = shutil.copytree(made, tmp_path / "half")
    tensors, metadata = read_tensor_file(folder / calibration_folder.LEARNED)
    write_tensor_file(
        folder / calibration_folder.LEARNED, TensorFile(tensors, metadata | {"share": "0.5"})
    )
    shares = []
    for options in ({}, {"repair_share": 0.25}, {"repair_share": 0}):
        llm = make_llm(calibration=folder, max_new_tokens=1, memory_cap_mb=0, **options)
        llm.prebuild([A, B, C])
        report = ask(llm, PROMPT)[1]
        shares.append(report.repaired_tokens / (report.repaired_tokens + report.reused_tokens))
    assert shares == pytest.approx([0.5, 0.25, 0], abs=0.01)


def test_look_alikes_get_more_repair_at_once_and_are_never_redone(make_llm, made):
    alike = A.replace("847", "312").replace("Verrin", "Halden")
    llm = make_llm(calibration=made, repair_share=0.1)
    llm.prebuild([A, B, alike])
    unlike, like = (ask(llm, rag_prompt(A, it), max_new_tokens=1)[1] for it in (B, alike))
    assert like.repaired_tokens > 2 * unlike.repaired_tokens
    whole = ask(llm, rag_prompt(A, alike))[1]
    assert (faults(whole), whole.repaired_tokens < whole.reused_tokens) == ([], True)


def test_a_folder_that_cannot_be_used_is_refused_with_its_cause(make_llm, made, tmp_path):
    with pytest.raises(PrefetchRagError, match="wrote none there"):
        make_llm(calibration=tmp_path)
    with pytest.raises(PrefetchRagError, match="made for another model"):
        make_llm(tiny_model(seed=1), calibration=str(made))
    folder = shutil.copytree(made, tmp_path / "later")
    tensors, metadata = read_tensor_file(folder / calibration_folder.LEARNED)
    write_tensor_file(
        folder / calibration_folder.LEARNED, TensorFile(tensors, metadata | {"version": "2"})
    )
    with pytest.raises(PrefetchRagError, match="version '2'"):
        make_llm(calibration=folder)


def test_the_users_damaged_calibration_is_reported_and_left_out(make_llm, made):
    folder = calibration_folder.CalibrationFolder.of_user(model_of(make_llm()).signature).path
    path = shutil.copytree(made, folder) / calibration_folder.LEARNED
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
        path.parent for path in calibration_folder.SHIPPED.glob(f"*/{calibration_folder.LEARNED}")
    ]
    assert {each.name for each in folders} == {"SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"}
    for path in folders:
        signature = read_tensor_file(path / calibration_folder.LEARNED).metadata["signature"]
        folder = calibration_folder.CalibrationFolder.shipped(signature)
        assert folder.path == path and folder.learned() and not folder.quick_fit().absent_reason
        assert folder.transform().tensors["step"] > 0
        assert sum(each.stat().st_size for each in path.iterdir()) < 20e6
