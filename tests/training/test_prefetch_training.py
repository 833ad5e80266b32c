"""`prefetch-rag train`, and answering with what it writes."""

import json
import shutil
import threading

import pytest
import torch

from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag import PrefetchRagError
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.training import train_parts
from prefetch_rag.config import Settings
from prefetch_rag.prefetch import parts
from prefetch_rag.prefetch.generator import QueryGenerator
from prefetch_rag.prefetch.network import Network
from prefetch_rag.prefetch.parts import Parts, Predictor
from prefetch_rag.prefetch.signs import Signs
from prefetch_rag.store.tensor_file import TensorFile, write_tensor_file
from prefetch_rag.training.prefetch import fit, run, traces
from prefetch_rag.training.prefetch.figures import HeldOut
from prefetch_rag.training.prefetch.labels import UNKNOWN, labels_of
from prefetch_rag.training.prefetch.traces import Pair, Trace, TraceRecord
from prefetch_rag.util.scratch import training_folder
from tests.helpers import ask, documents, rag_prompt, retriever_of
from tests.seams import foresee
from tests.tiny import ROWS, A, B, chat_ids, tiny_model, tiny_tokenizer

ALWAYS = {"entropy_threshold": 0, "fire_threshold": 0, "reuse_threshold": 1}


def write_lines(path, rows, encoding="utf-8"):
    path.write_text("\r\n".join(map(json.dumps, rows)), encoding=encoding)
    return path


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    corpus = [row | {"text": row["text"][:150]} for row in ROWS[:12]]
    questions = [{"question": f"What is fact {n}?", "gold_ids": [ROWS[n]["id"]]} for n in range(10)]
    corpus_file = write_lines(folder / "corpus.jsonl", corpus)
    return corpus_file, write_lines(folder / "questions.jsonl", questions, "utf-16")


@pytest.fixture(scope="module")
def trained(inputs, tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("parts")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traces, "ANSWER_TOKENS", 24)
        patch.setattr(fit, "EPOCHS", 3)
        assert train_parts(Settings(model=tiny_folder), [inputs[0]], [inputs[1]], out, None)
    return out


@pytest.fixture
def make_trained(make_llm, trained):
    def make(model=None, search=lambda _: documents(b=B), **config):
        config = {"predictor": trained, "generate_queries": False} | config
        return make_llm(model, retriever=retriever_of(search), prefetch=config, max_new_tokens=30)

    return make


def test_its_folder_is_small_and_the_report_says_which_predictor_ran(trained, make_trained):
    names = {path.name for path in trained.iterdir()}
    assert names == {"predictor.safetensors", "generator.safetensors", "figures.md"}
    assert sum(path.stat().st_size for path in trained.iterdir()) < 3e6
    assert "model-labelled" in (trained / "figures.md").read_text()
    used = [make_trained(), make_trained(predictor="auto"), make_trained(mode="sync")]
    assert [ask(llm, "Why?")[1].predictor for llm in used] == ["trained", "rule", None]


def test_it_resumes_and_prints_held_out_figures(cli, inputs, tiny_folder, tmp_path, monkeypatch):
    labelled, trace = [], traces.trace

    def killed_at_the_fourth(engine, index, question):
        labelled.append(question)
        if len(labelled) == 4:
            raise RuntimeError("killed")
        return trace(engine, index, question)

    monkeypatch.setattr(traces, "trace", killed_at_the_fourth)
    monkeypatch.setattr(fit, "EPOCHS", 1)
    bare = write_lines(tmp_path / "q.jsonl", [{"question": f"Why {n}?"} for n in range(6)])
    command = ["train", "--model", tiny_folder, "--corpus", inputs[0], "--questions", bare]
    assert cli(*command, "--out", tmp_path / "out")[0] == 1
    status, printed, _ = cli(*command, "--out", tmp_path / "out")
    assert (status, len(labelled), len(set(labelled))) == (0, 7, 6)
    assert "AUROC of a need" in printed and "from 2 others" in printed
    assert not list(training_folder().glob("*/*/*"))


def test_forget_deletes_the_corpus_that_a_killed_run_left(
    cli, inputs, tiny_folder, tmp_path, monkeypatch, make_llm
):
    def holders():
        files = (each for each in training_folder().rglob("*") if each.is_file())
        return [each for each in files if ROWS[0]["text"][:40].encode() in each.read_bytes()]

    monkeypatch.setattr(traces, "trace", lambda *_: 1 / 0)
    files = ["--corpus", inputs[0], "--questions", inputs[1], "--out", tmp_path / "out"]
    assert cli("train", "--model", tiny_folder, *files)[0] == 1 and holders()
    make_llm().forget([ROWS[0]["id"]])
    assert not holders()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"question": "Why?"}, {"query": "How?"}], 'line 2: expected an object with a "question"'),
        ([{"question": "Why?", "gold_ids": "a"}], "must be a list"),
        ([{"question": "Why?"}] * 9, "at least 5 questions"),
    ],
)
def test_bad_questions_are_refused_before_any_work(cli, inputs, tmp_path, rows, cause):
    questions = write_lines(tmp_path / "q.jsonl", rows)
    files = ["--corpus", inputs[0], "--questions", questions, "--out", tmp_path / "out"]
    status, _, error = cli("train", "--model", "never loaded", *files)
    assert status == 1 and cause in error


def test_parts_for_another_model_or_damaged_ones_are_refused(make_trained, trained, tmp_path):
    with pytest.raises(PrefetchRagError, match="trained for another model"):
        make_trained(tiny_model(seed=1))
    with pytest.raises(PrefetchRagError, match="holds no predictor"):
        make_trained(predictor=tmp_path)
    damaged = shutil.copytree(trained, tmp_path / "copy") / "predictor.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")
    with pytest.raises(PrefetchRagError, match="damaged"):
        make_trained(predictor=damaged.parent)


@pytest.mark.parametrize(
    ("model", "version"), [(DEFAULT_MODEL, "1"), ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "3")]
)
def test_the_shipped_parts_open_and_are_small(model, version):
    folder = parts.SHIPPED / model.partition("/")[2]
    assert Parts.load(folder).label.model == model
    assert parts.read_part(folder / parts.PREDICTOR).metadata["parts"] == version
    assert sum(each.stat().st_size for each in folder.iterdir()) < 4e6
    generator = QueryGenerator.load(folder / parts.GENERATOR)
    queries = generator.queries("Who directed Jaws, and where was he born?", "Steven Spielberg")
    assert any("Jaws" in query or "Spielberg" in query for query in queries)


@pytest.mark.parametrize(("has_won", "used"), [(True, "trained"), (False, "rule")])
def test_a_shipped_predictor_is_used_only_for_its_model_and_if_it_beat_the_rule(
    make_trained, trained, monkeypatch, tmp_path, has_won, used
):
    shipped = Parts.load(shutil.copytree(trained, tmp_path / "shipped" / "tiny"))
    shipped.label.beats_the_rule = has_won
    shipped.save()
    monkeypatch.setattr(parts, "SHIPPED", tmp_path / "shipped")
    llms = [make_trained(tiny_model(seed=seed), predictor="auto") for seed in (0, 1)]
    llms.append(make_trained(predictor=shipped.folder))
    assert [ask(llm, "Why?")[1].predictor for llm in llms] == [used, "rule", "trained"]


def test_the_loop_forecasts_as_training_did_with_drafts_or_without(
    make_trained, trained, picked, components, monkeypatch
):
    foreseen = foresee(components)
    seen, forecast = [], Predictor.forecast
    monkeypatch.setattr(
        Predictor, "forecast", lambda it, row: seen.append((row, forecast(it, row))) or seen[-1][1]
    )
    llm = make_trained(entropy_threshold=99, fire_threshold=1)
    ask(llm, rag_prompt(A), drafts=False)
    (rows, forecasts), whole = zip(*seen, strict=True), chat_ids(tiny_tokenizer(), rag_prompt(A))
    whole += picked
    saved = Parts.load(trained)
    at_once = saved.forecasts(saved.network(saved.network.windows(torch.stack(rows))), 99)
    assert [it.need for it in forecasts] == pytest.approx([it.need for it in at_once], abs=1e-4)

    seen.clear()
    foreseen += whole
    assert ask(llm, rag_prompt(A))[1].drafted_tokens > 20
    drafted = torch.stack([row for row, _ in seen])
    torch.testing.assert_close(drafted, torch.stack(rows), atol=1e-3, rtol=1e-3)


def test_the_same_question_gets_the_same_answer_and_fetches(make_trained):
    llm = make_trained(**ALWAYS)
    runs = [ask(llm, rag_prompt(A)) for _ in range(3)]
    outcomes = {(text, *((it.query, it.fired_at) for it in r.retrievals)) for text, r in runs}
    assert len(outcomes) == 1 and len(runs[0][1].retrievals) == 4


def test_queries_are_generated_off_the_models_thread(make_trained, monkeypatch):
    threads, asked, queries = set(), [], QueryGenerator.queries

    def varied(generator, question, answer):
        threads.add(threading.current_thread().name)
        return [f"{queries(generator, question, answer)[0]}!", "variant"]

    def search(query):
        asked.append(query)
        return documents(b=B) if query == "variant" else documents(a=A, c="Other text, at length.")

    monkeypatch.setattr(QueryGenerator, "queries", varied)
    config = ALWAYS | {"generate_queries": True, "max_retrievals": 1, "timeout_s": 60}
    report = ask(make_trained(search=search, **config), "Why?")[1]
    assert threads == {"prefetch-rag background"}
    assert sorted(each.query for each in report.retrievals) == sorted(asked)
    assert [chunk.id for chunk in report.chunks] == ["a", "b"]


@pytest.mark.slow
def test_a_saved_generator_writes_what_it_was_taught(tmp_path):
    generator = QueryGenerator.untrained("google-t5/t5-small")
    example = ("Who?", "It was", "Ada Verrin")
    optimizer = torch.optim.Adam(generator.adapter().values(), 3e-3)
    assert generator.queries(*example[:2]) != ["Ada Verrin"]
    for _ in range(20):
        optimizer.zero_grad()
        generator.loss([example]).backward()
        optimizer.step()
    generator.save(tmp_path / "saved")
    loaded = QueryGenerator.load(tmp_path / "saved")
    assert loaded.queries(*example[:2]) == ["Ada Verrin"]
    torch.testing.assert_close(loaded.loss([example]), generator.loss([example]), atol=1e-3, rtol=0)


def test_generated_queries_without_trained_parts_are_refused(tiny_folder):
    with pytest.raises(PrefetchRagError, match="needs trained parts"):
        PredictivePrefetchLLM(model=tiny_folder, prefetch={"generate_queries": True})


def account_of(entropies, **fields):
    fields = {"pieces": [" x"] * len(entropies), "is_cut": False, "missing": {}} | fields
    fields.setdefault("signs", [Signs()] * len(entropies))
    return TraceRecord(question="", top_k=1, has_gold=True, entropies=entropies, **fields)


def test_labels_follow_the_paired_run():
    pieces = ["It", " was", " Ada", " Verrin", ",", " of", " Hal", "den"]
    rankings = [["old"], ["old"], ["gold"], ["gold"], ["gold"]]
    pair = Pair(at=5, rankings=rankings, new={"gold": ""}, entropy_after=4.0)
    account = account_of(
        [0, 0, 0, 0, 0, 4, 0, 0], pieces=pieces, missing={"gold": ""}, pairs=[pair]
    )
    labels = labels_of(account, [3])
    assert labels.need[:, 0].tolist() == [1, 1, 1, 1, 0, 0, 0]
    assert labels.wait.tolist() == [2, 1, 0, 0, *[UNKNOWN] * 3]
    assert labels.sufficiency.tolist() == [0] * 5 + [UNKNOWN] * 2
    assert labels.clarity.tolist() == [1, 0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(("brought", "label"), [("gold", 1), ("other", 0), (None, UNKNOWN)])
def test_a_need_counts_only_if_its_fetch_helped(brought, label):
    pairs = [Pair(at=3, rankings=[[]] * 2, new={brought: ""}, entropy_after=0)] if brought else []
    signs = [Signs("Ada", is_due=index == 3) for index in range(5)]
    account = account_of([0] * 5, signs=signs, missing={"gold": ""}, pairs=pairs)
    assert labels_of(account, [3]).need[:, 0].tolist() == [label, label, 0, 0]


@pytest.mark.parametrize(("version", "width"), [("1", 19), ("2", 23)])
def test_parts_of_earlier_formats_still_predict(make_trained, trained, tmp_path, version, width):
    new = Parts.load(trained)
    network = Network(new.network.inner.in_features + width, len(new.label.levels), width)
    metadata = {"label": new.label.model_dump_json(exclude={"beats_the_rule"}), "parts": version}
    write_tensor_file(tmp_path / parts.PREDICTOR, TensorFile(network.state_dict(), metadata))
    report = ask(make_trained(predictor=tmp_path, **ALWAYS), rag_prompt(A))[1]
    assert (report.predictor, len(report.retrievals)) == ("trained", 4)


def test_it_learns_a_sign_that_comes_before_the_need(trained, monkeypatch):
    def planted():
        need, signals = int(torch.randint(12, 30, ())), torch.randn(29, 40)
        signals[need - 11, 25:30] += 4  # one token, ten before the need
        pair = Pair(at=need, rankings=[["gold"]] * 2, new={"gold": ""}, entropy_after=None)
        entropies = [4.0 * (index == need) for index in range(30)]
        return Trace(account_of(entropies, missing={"gold": ""}, pairs=[pair]), signals)

    torch.manual_seed(0)
    monkeypatch.setattr(fit, "EPOCHS", 26)
    monkeypatch.setattr(fit, "INNER_LEARNING_RATE", fit.LEARNING_RATE)
    label = Parts.load(trained).label.model_copy(update={"levels": [3.0]})
    label.curve = run.NeedCurve(thresholds=[3.0], rates=[10])
    network = fit.fit([planted() for _ in range(96)], label.levels, None)
    part_score = HeldOut(Parts(trained, label, network), [planted() for _ in range(20)]).need(10)[0]
    assert part_score.trained > 0.9 > 0.6 > part_score.stand_in
