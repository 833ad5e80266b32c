"""The command line: as a user runs it, and in this process where that is enough."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from prefetch_rag import Report
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli.llm_options import settings_for
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import Manifest, read_manifest
from tests.helpers import SMALL_MODEL, entries, snapshot
from tests.tiny import ROWS, A, B, stock_text, tiny_model, tiny_tokenizer


def test_a_new_process_answers_from_the_index_and_rewrites_nothing(cli, tmp_path):
    corpus, index = tmp_path / "corpus.jsonl", tmp_path / "index"
    corpus.write_text("\n".join(json.dumps(row) for row in ROWS[:4]))
    assert cli("index", corpus, "--index", index, "--model", SMALL_MODEL)[0] == 0
    files = snapshot(index / "kv")

    command = [Path(sys.executable).with_name("prefetch-rag"), "ask", "--index", index, "--json"]
    question = ["What was Verrin Tidal Power's total revenue?", "--top-k=2", "--max-new-tokens=30"]
    done = subprocess.run([*command, *question], capture_output=True, text=True, check=True)
    output = json.loads(done.stdout)
    assert done.stderr == ""
    assert "$847M" in output["answer"]
    assert output["sources"][0] == {"id": ROWS[0]["id"], "text": ROWS[0]["text"]}
    assert [chunk.hit for chunk in Report(**output["report"]).chunks] == [True, True]
    assert snapshot(index / "kv") == files


def test_indexing_again_replaces_an_edited_file(cli, tmp_path, tiny_folder):
    docs, index = tmp_path / "docs", tmp_path / "docs" / "index"
    docs.mkdir()
    (docs / "a.txt").write_text("\n\n".join(row["text"] for row in ROWS[:4]))
    (docs / "b.md").write_text(B)
    cli("index", docs, "--index", index, "--model", tiny_folder)
    assert len(entries(index)) > 3

    (docs / "a.txt").write_text(A)
    status, out, _ = cli("index", docs, "--index", index)
    assert (status, len(entries(index))) == (0, 2)
    assert "1 built, 1 already stored" in out
    output = json.loads(cli("ask", "--index", index, "Why?", "--json", "--max-new-tokens=2")[1])
    assert {source["text"] for source in output["sources"]} == {A, B}


def test_ask_takes_the_llms_settings_and_a_prompt(cli, tmp_path, tiny_folder):
    (corpus := tmp_path / "corpus.jsonl").write_text(json.dumps({"id": "a", "text": A}))
    cli("index", corpus, "--index", index := tmp_path / "index", "--model", tiny_folder)
    options = ["--reuse=off", "--dtype=float32", "--no-drafts", "--max-new-tokens=6", "--json"]
    options += ["--prefetch=off", "--prompt", "{question} {other}\n{context}"]
    output = json.loads(cli("ask", "--index", index, "{context}?", *options)[1])["attempts"][0]
    expected = stock_text(tiny_model(), tiny_tokenizer(), f"{{context}}? {{other}}\n{A}", 6)
    assert (output["answer"], output["report"]["reused_tokens"]) == (expected, 0)


def test_an_index_keeps_its_dtype_for_later_runs_and_for_ask(cli, tmp_path, tiny_folder):
    (corpus := tmp_path / "corpus.jsonl").write_text(json.dumps({"id": "a", "text": A}))
    command = ["index", corpus, "--index", index := tmp_path / "index"]
    assert cli(*command, "--model", tiny_folder, "--dtype=bfloat16")[0] == 0
    assert cli(*command, "--dtype=float8")[0] == 1
    assert "0 built, 1 already stored" in cli(*command)[1]
    assert settings_for(read_manifest(index), index, {}).dtype == "bfloat16"
    assert settings_for(read_manifest(index), index, {"model": "another"}).dtype is None
    cli(*command, "--dtype=auto")
    assert read_manifest(index).dtype is None


def test_an_unreadable_file_is_named_and_the_others_are_indexed(cli, tmp_path, tiny_folder):
    good, bad, index = tmp_path / "red\x1b[31m.txt", tmp_path / "photo.txt", tmp_path / "index"
    good.write_text(A)
    bad.write_bytes(bytes(range(256)))
    status, _, err = cli("index", good, bad, "--index", index, "--model", tiny_folder)
    assert status == 1
    assert "photo.txt: not a text file" in err

    status, out, _ = cli("ask", "--index", index, "Why?", "--max-new-tokens=2")
    assert status == 0
    assert "red\\x1b[31m.txt" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask", "--index", "nowhere", "Why?"], "there is no index in nowhere"),
        (["ask", "--index", "nowhere", " "], "the question is empty"),
        (["ask", "--index", "nowhere", "Why?", "--reuse", "always"], "--reuse"),
        (["ask", "--index", "nowhere", "Why?", "--repair-share", "2"], "--repair-share"),
        (["serve", "--index", "nowhere", "--prefetch", "soon"], "--prefetch: mode"),
        (["serve", "--index", "nowhere", "--chat-template-kwargs", "{"], "not JSON"),
        (["serve", "--index", "nowhere", "--prompt", "{question}"], "both {context}"),
        (["ask", "Why?"], "--index"),
        (["index", "missing.txt", "--index", "new"], "missing.txt does not exist"),
        (["index", ".", "--index", "new"], "there is no text"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*arguments)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert cause in err
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def index(cli, tmp_path, tiny_folder):
    (tmp_path / "a.txt").write_text(A)
    cli("index", tmp_path / "a.txt", "--index", tmp_path / "index", "--model", tiny_folder)
    return tmp_path / "index"


def test_ask_without_a_question_answers_each_line_and_survives_a_bad_one(cli, index, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Why?\r\n\n{'long ' * 3000}\nWhen?"))
    status, out, err = cli("ask", "--index", index, "--json", "--max-new-tokens=2")
    assert [json.loads(line)["sources"][0]["text"] for line in out.splitlines()] == [A, A]
    assert (status, err.count("error: the prompt's")) == (1, 1)


def test_compare_agrees_with_stock_where_nothing_is_approximated(cli, index, tmp_path):
    (file := tmp_path / "QUESTIONS.TXT").write_bytes("Why?\r\n\r\nWhen?\r\n".encode("utf-16"))
    options = ["--index", index, "--questions", file, "--max-new-tokens=4"]
    status, out, _ = cli("compare", "Who?", *options, "--reuse=off")
    assert (status, "3 of 3 answers are the same" in out) == (0, True)
    assert "there are no questions" in cli("compare", "--index", index)[2]


def test_compare_reads_gold_answers_from_jsonl(cli, index, tmp_path):
    file, rows = tmp_path / "questions.jsonl", [{"question": "Who?"}]
    rows += [{"question": "When?", "answers": it} for it in (["1760", "then"], 1760)]
    file.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    command = ["compare", "--index", index, "--questions", file, "--max-new-tokens=1"]
    assert "Right answers: stock 0, ours 0, of 2." in cli(*command)[1]
    file.write_text(json.dumps({"question": "When?", "answers": {"text": "1760"}}))
    assert "the answers to 'When?' must be strings or numbers" in cli(*command)[2]


def test_the_demo_shows_both_answers_and_times(cli, tiny_folder):
    status, out, _ = cli("demo", "--model", tiny_folder)
    assert status == 0
    assert out.count("Stock transformers") == 5
    assert out.count("first token") == 12
    assert "Fetched at token" in out.partition("Retrieving once")[2]


def test_editing_one_of_two_equal_files_keeps_the_others_kv(cli, tmp_path, tiny_folder):
    for name in ("a.txt", "b.txt", "logo.png"):
        (tmp_path / name).write_text(A)
    status, out, err = cli("index", tmp_path, "--index", tmp_path, "--model", tiny_folder)
    assert (status, "Skipped 1 file" in out + err) == (0, True)
    (tmp_path / "b.txt").write_text(B)
    cli("index", tmp_path / "b.txt", "--index", tmp_path)
    assert len(entries(tmp_path)) == 2


def test_store_shows_verifies_and_prunes(cli, make_llm, store):
    make_llm().prebuild([row["text"] for row in ROWS[:4]])
    damaged, later, *_ = entries(store)
    assert "LlamaForCausalLM" in cli("store", store)[1]
    assert cli("store", store, "--verify")[0] == 0

    damaged.write_bytes(damaged.read_bytes()[:-5])
    status, out, _ = cli("store", store, "--verify")
    assert (status, len(entries(store))) == (1, 4)
    assert f"{damaged.name}: its file is damaged" in out

    later.write_bytes(later.read_bytes().replace(b"prefetch-rag/1", b"prefetch-rag/2"))
    output = json.loads(cli("store", store, "--prune", "--json")[1])
    assert (output["deleted"], output["models"][0]["chunks"], later.exists()) == (1, 3, True)
    assert cli("store", store, "--max-mb", 0)[0] == 0
    assert entries(store) == []


def test_a_rare_word_is_located_although_its_meaning_is_unknown(tmp_path):
    codes = [f"zq{number}x{number * 7}" for number in range(100, 160)]
    passages = [Passage(Chunk(code, f"{A[:120]} Ref {code}."), "", code) for code in codes]
    index = Index.create(tmp_path, Manifest(model="any model"))
    index.update([], passages)
    shutil.rmtree(tmp_path / "bm25")  # as a killed run leaves it
    for each in (index, Index.open(tmp_path)):
        assert all(code in [p.chunk.id for p in each.search(code, 3)] for code in codes[::6])
        each.update([], [])
    assert (tmp_path / "bm25").is_dir()
