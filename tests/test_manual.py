"""The README's code and the cookbook's notebooks, run with the small model."""

import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from chromadb.api.client import SharedSystemClient

from prefetch_rag import collect_reports
from prefetch_rag.cli import DEFAULT_MODEL
from tests.helpers import SMALL_MODEL

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "cookbook").glob("*.ipynb"))
README_CODE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def as_a_new_user(monkeypatch, tmp_path, real_llm):
    monkeypatch.chdir(tmp_path)
    # An in-memory Chroma is shared by the whole process.
    monkeypatch.setattr(SharedSystemClient, "_identifier_to_system", {})


@pytest.mark.parametrize("code", README_CODE, ids=["langchain", "llama-index"])
def test_the_readmes_code_answers_from_stored_chunks(code, capsys):
    with collect_reports() as reports:
        exec(code.replace(DEFAULT_MODEL, SMALL_MODEL), {})
    assert "212" in capsys.readouterr().out
    assert [chunk.hit for chunk in reports[0].chunks] == [True, True]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_saved_with_its_outputs(path, monkeypatch, tiny_folder):
    sample = runpy.run_path(ROOT / "cookbook" / "sample.py")
    smaller = {"MODEL": SMALL_MODEL, "CORPUS": sample["CORPUS"][:12]}
    if path.stem == "1-langchain":  # its stock model is slow
        smaller |= {"CORPUS": sample["CORPUS"][:2], "QUESTIONS": sample["QUESTIONS"][:2]}
    text = path.read_text("utf-8")
    if path.stem == "6-training":  # it writes several answers to each question
        smaller["FOLDER"], text = Path.cwd(), text.replace(SMALL_MODEL, tiny_folder.as_posix())
        for name, count in (("corpus.jsonl", 12), ("questions.jsonl", 5)):
            lines = (sample["FOLDER"] / name).read_bytes().splitlines(keepends=True)
            Path(name).write_bytes(b"".join(lines[:count]))
    monkeypatch.setitem(sys.modules, "sample", SimpleNamespace(**sample | smaller))
    cells = [it for it in json.loads(text)["cells"] if it["cell_type"] == "code"]
    with collect_reports() as reports:
        exec("\n".join("".join(cell["source"]) for cell in cells), {"__name__": "__main__"})
    assert reports and all(report.output_tokens for report in reports)

    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert outputs and all(output["output_type"] != "error" for output in outputs)


def test_the_recipes_run(capsys):
    page = (ROOT / "docs" / "recipes.md").read_text("utf-8").replace(DEFAULT_MODEL, SMALL_MODEL)
    set_up, *recipes, looking_ahead = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(set_up, names := {})
    for code in recipes:
        with collect_reports() as reports:
            exec(code, dict(names))
        assert "212" in capsys.readouterr().out and reports[0].chunks
        assert not any("not stored" in (chunk.reason or "") for chunk in reports[0].chunks)
    exec(looking_ahead, dict(names))
    assert capsys.readouterr().out.splitlines() == names["texts"][:2]


def test_a_graph_with_a_checkpointer_continues_from_its_last_turn(capsys):
    page = (ROOT / "docs" / "agents.md").read_text("utf-8")
    _, _, graph, structured, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    with collect_reports() as reports:
        exec(graph.replace(DEFAULT_MODEL, SMALL_MODEL), names := {})
    first, second = capsys.readouterr().out.split("212", 1)
    assert "55" in second and "55" not in first
    assert reports[1].reused_tokens >= reports[0].prompt_tokens
    exec(structured.replace("llm.with", "array = llm.with"), names)
    assert names["array"].turbines == 212
