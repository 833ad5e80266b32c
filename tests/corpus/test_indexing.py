"""`index`, run again: after changes, after failures, and beside a reader."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from itertools import count

import numpy
import pytest

from prefetch_rag.corpus import ledger, scan
from prefetch_rag.corpus.chroma import Collection
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.keywords import Keywords
from prefetch_rag.store.aliases import Aliases
from prefetch_rag.store.folder import Store
from prefetch_rag.store.model_store import ModelStore
from prefetch_rag.store.tensor_file import read_metadata
from tests.helpers import entries, snapshot
from tests.store.test_released_formats import RELEASED
from tests.tiny import A, B, C


@pytest.fixture(autouse=True)
def one_embedder(monkeypatch, embeddings):
    monkeypatch.setattr(Index, "_embedder", embeddings._client)


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def index(cli, docs, tmp_path, tiny_folder):
    return lambda *arguments: cli(
        "index", *arguments or [docs], "--index", tmp_path / "index", "--model", tiny_folder
    )


def records(**texts):
    return "\n".join(json.dumps({"id": id, "text": text}) for id, text in texts.items())


def contents(folder):
    """The texts that Chroma, BM25 and the store hold, which must be the same."""
    passages = list(Index.open(folder).everything())
    keywords = json.loads((folder / "bm25" / "ids.json").read_text())["ids"]
    assert sorted(keywords) == sorted(passage.chunk.id for passage in passages)
    texts = {passage.chunk.text for passage in passages}
    assert {read_metadata(path)["text"] for path in entries(folder)} == texts
    assert len(list(folder.glob("kv/v1/aliases/by-id/*/*"))) == len(passages)
    return texts


def test_only_what_changed_is_read_embedded_and_built(index, docs, tmp_path, monkeypatch):
    for name, text in {"same.md": A, "gone.txt": B, "rows.jsonl": records(x=C, y=A[9:])}.items():
        (docs / name).write_text(text)
    index()
    read, read_file = [], scan.read_file
    monkeypatch.setattr(scan, "read_file", lambda path: read.append(path.name) or read_file(path))
    before = snapshot(tmp_path / "index" / "kv"), snapshot(tmp_path / "index" / "bm25")
    assert "0 added, 0 removed. KV: 0 built, 4 already" in index()[1]
    assert (snapshot(tmp_path / "index" / "kv"), snapshot(tmp_path / "index" / "bm25")) == before

    (docs / "gone.txt").unlink()
    (docs / "rows.jsonl").write_text(records(x=C, z=B[:99] + "."))
    assert "1 added, 2 removed. KV: 1 built, 2 already" in index()[1]
    assert read == ["rows.jsonl"]
    assert contents(tmp_path / "index") == {A, C, B[:99] + "."}


def test_what_was_not_named_or_cannot_be_read_stays(index, docs, tmp_path, caplog):
    for name, text in {"a.txt": A, "b.txt": B, "c.jsonl": records(c=C)}.items():
        (docs / name).write_text(text)
    index()
    (docs / "b.txt").unlink()
    (docs / "c.jsonl").write_text("{half")
    status, _, err = index(docs / "a.txt", docs / "c.jsonl")
    assert (status, "c.jsonl, line 1" in err, "b.txt is gone" in caplog.text) == (1, True, True)
    assert contents(tmp_path / "index") == {A, B, C}
    assert index(docs / "b.txt")[0] == 0
    assert contents(tmp_path / "index") == {A, C}


def test_names_that_are_not_unicode_are_kept_apart(index, docs, tmp_path, caplog):
    for name, text in {b"\xe0.txt": A, b"\xe1.txt": B, b"c.txt": C}.items():
        (docs / os.fsdecode(name)).write_text(text)
    index()
    index(docs / "c.txt")
    assert (contents(tmp_path / "index"), "gone" in caplog.text) == ({A, B, C}, False)


@pytest.mark.parametrize("runs", [[["1.jsonl"], ["2.jsonl"]], [["2.jsonl", "1.jsonl"]]])
def test_two_files_may_use_the_same_ids(index, docs, tmp_path, runs):
    (docs / "1.jsonl").write_text(records(x=A, y=C))
    (docs / "2.jsonl").write_text(records(x=B, y=C))
    assert {index(*(docs / name for name in names))[0] for names in runs} == {0}
    assert contents(tmp_path / "index") == {A, B, C}
    assert len(Index.open(tmp_path / "index").search(C, 4)) == 3
    assert "4 documents as 4 chunks: 0 added, 0 removed" in index()[1]
    (docs / "2.jsonl").write_text(records(x=B, y=C, z=A[9:]))
    assert "1 added, 0 removed" in index()[1]
    (docs / "1.jsonl").unlink()
    assert index(docs / "1.jsonl")[0] == 0
    assert contents(tmp_path / "index") == {B, C, A[9:]}


def test_an_id_that_one_file_repeats_is_named_on_every_run(index, docs):
    (docs / "1.jsonl").write_text(f"{records(x=A)}\n{records(x=B)}")
    for _ in range(2):
        status, _, err = index()
        assert (status, "1.jsonl: the id 'x' is taken" in err) == (1, True)


SECRET = "The budget of Project Qzxfalcon is 73 million dollars."


def holders(folder, *needles):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {it.name for it in files for each in needles if each.lower() in it.read_bytes().lower()}


@pytest.mark.parametrize("is_edited", [False, True])
def test_deleted_text_is_in_no_file_of_the_index(index, cli, docs, tmp_path, is_edited):
    folder = tmp_path / "index"

    (docs / "a.txt").write_text(A)
    (docs / "secret.txt").write_text(f"{SECRET} {B}")
    index()
    assert cli("ask", "What is the budget?", "--index", folder, "--max-new-tokens", 2)[0] == 0
    assert {"chroma.sqlite3", "vocab.index.json"} <= holders(folder, b"Qzxfalcon")
    opened = Index.open(folder)
    vector = opened._chroma.call("get", ids=[str(docs / "secret.txt")], include=["embeddings"])
    opened._chroma._close()
    with next(folder.rglob("data_level0.bin")).open("r+b") as graph:  # Chroma does this by chance.
        graph.seek(-100, os.SEEK_END)
        graph.write(SECRET.encode())
    if is_edited:
        (docs / "secret.txt").write_text(B)
        assert index(docs, "--store", tmp_path / "elsewhere")[0] == 0
    else:
        (docs / "secret.txt").unlink()
        assert index()[0] == 0
    assert not holders(folder, b"Qzxfalcon", b"73 million")
    with closing(sqlite3.connect(folder / "chroma" / "chroma.sqlite3")) as database:
        blocks = database.execute("SELECT block FROM embedding_fulltext_search_data").fetchall()
    assert blocks and not any(b"zxf" in block for (block,) in blocks)
    first, second = vector["embeddings"][0][:2]
    for path in (folder / "chroma").rglob("data_level0.bin"):
        numbers = numpy.fromfile(path, "float32")
        assert not (numpy.isclose(numbers[:-1], first) & numpy.isclose(numbers[1:], second)).any()
    assert Index.open(folder).search(A, 1)[0].chunk.text == A


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("share", lambda share: [path.rename(share / f".{path.name}") for path in share.iterdir()]),
        ("share", shutil.rmtree),
        ("", lambda share: (share / "rows.jsonl").unlink()),
        ("share/rows.jsonl", lambda share: (share / "rows.jsonl").unlink()),
        ("", lambda share: (share / "rows.jsonl").write_text("")),
    ],
    ids=["empty", "missing", "below", "file", "truncated"],
)
def test_what_is_suddenly_empty_stays_unless_asked(index, docs, tmp_path, named, change):
    (share := docs / "share").mkdir()
    (share / "rows.jsonl").write_text(records(x=A, y=B))
    (docs / "c.txt").write_text(C)
    index()
    change(share)
    for _ in range(2):
        status, _, err = index(docs / named)
        assert (status, "keeps its 2 documents; pass --allow-empty" in err) == (1, True)
    assert contents(tmp_path / "index") == {A, B, C}
    assert index(docs / named, "--allow-empty")[0] == 0
    assert contents(tmp_path / "index") == {C}


def test_an_index_that_was_emptied_can_be_filled_again(index, docs, tmp_path):
    (docs / "a.txt").write_text(A)
    index()
    (docs / "a.txt").unlink()
    assert index()[0] == 1
    assert "0 added, 1 removed" in index(docs, "--allow-empty")[1]
    (docs / "b.txt").write_text(B)
    index()
    assert [it.chunk.text for it in Index.open(tmp_path / "index").search(A, 5)] == [B]


def test_links_that_lead_out_are_skipped_and_counted(index, docs, tmp_path):
    (outside := tmp_path / "docs-private").mkdir()
    (outside / "b.txt").write_text(B)
    (docs / ".data").mkdir()
    (docs / ".data" / "c.txt").write_text(C)
    (docs / "z.txt").write_text(A)
    links = {"file.txt": outside / "b.txt", "folder": outside, "up": "..", "chain.txt": "file.txt"}
    links |= {"again.txt": "z.txt", "c.txt": ".data/c.txt", "here": ".", "loop.png": "loop.png"}
    for name, target in links.items():
        (docs / name).symlink_to(target)
    assert index(docs / "file.txt")[0] == 0
    assert contents(tmp_path / "index") == {B}
    status, out, err = index()
    assert (status, "Skipped 4 links that lead out" in err, "2 documents" in out) == (0, True, True)
    assert contents(tmp_path / "index") == {A, C}


def test_a_run_that_ends_before_any_of_its_writes_is_finished_by_the_next(
    index, docs, tmp_path, monkeypatch
):
    writes_left = [-1]

    def mortal(write):
        def wrapped(*arguments, **options):
            writes_left[0] -= 1
            if writes_left[0] == 0:
                raise SystemExit(137)
            return write(*arguments, **options)

        return wrapped

    writers = {Collection: "call", Keywords: "save", ModelStore: "write", Store: "erase"}
    for owner, name in [*writers.items(), (Aliases, "add"), (Aliases, "remove")]:
        monkeypatch.setattr(owner, name, mortal(getattr(owner, name)))
    (docs / "same.txt").write_text(A)
    (docs / "edited.txt").write_text(B)
    index()
    for fatal in count(1):
        (docs / "edited.txt").write_text(text := f"Version {fatal}. {B}")
        writes_left[0] = fatal
        was_killed, writes_left[0] = index()[0] == 137, -1
        assert A in [passage.chunk.text for passage in Index.open(tmp_path / "index").search(A, 2)]
        index()
        assert contents(tmp_path / "index") == {A, text}
        if not was_killed:
            break
    assert fatal > 10


def test_a_reader_sees_what_another_process_wrote(index, docs, tmp_path):
    (docs / "a.txt").write_text(A)
    index()
    reader = Index.open(tmp_path / "index")
    assert len(reader.search(B, 5)) == 1
    program = f"""
from pathlib import Path
from prefetch_rag.corpus.index import *
Index._embed = lambda *_: {reader._embed([B]).tolist()}
Index.open(Path({str(tmp_path / "index")!r})).update([], [Passage(Chunk("new", "???"), "", "")])
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "new" in [passage.chunk.id for passage in reader.search(B, 5)]


def test_only_a_file_that_was_named_or_that_failed_is_an_error(index, docs, tmp_path):
    (docs / "a.jsonl").write_text(f'{records(a=A)}\n{{"text": null}}')
    for name in ("a.png", "b.PNG", "program"):
        (docs / name).write_bytes(bytes(range(256)))
    status, _, err = index()
    assert (status, "Skipped 3 files" in err, "2 .png, 1 with no" in err) == (0, True, True)
    assert contents(tmp_path / "index") == {A}
    for name in ("a.png", "program"):
        assert index(docs / name, docs)[0] == 1
    (docs / "a.pdf").write_text(A)
    assert index()[0] == 1


def test_the_end_of_a_long_document_is_embedded(index, docs, tmp_path):
    start = "Row 17: 4.25, 9.5; " * 75
    (docs / "a.jsonl").write_text(records(a=f"{start}Cats purr.", b=f"{start}Taxes rose."))
    index()
    opened = Index.open(tmp_path / "index")
    cats, taxes = opened._embed([opened.search(it, 1)[0].titled_text for it in ("Cats", "Taxes")])
    assert cats @ taxes < 0.999


@pytest.mark.parametrize("release", ["first", "second"])
def test_an_index_of_an_earlier_release_opens_and_updates(cli, docs, tmp_path, release):
    """Each release indexed three files in /example/docs, and again once `SECRET` was deleted."""
    with tarfile.open(RELEASED / "indexes.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder, ferry = tmp_path / release, "The ferry to Skellow takes an hour."
    options = "--index", folder, "--model", RELEASED / "model"
    assert Index.open(folder).search("How long is the ferry?", 1)[0].chunk.text == ferry
    assert Index.open(folder).search("부산 등대", 1)[0].chunk.id == "1"
    assert holders(folder, b"Qzxfalcon")

    (docs / "more.jsonl").write_text(records(**{"1": A}))
    assert "1 added, 0 removed. KV: 1 built, 3 already" in cli("index", docs, *options)[1]
    assert (len(contents(folder)), holders(folder, b"Qzxfalcon")) == (4, set())
    assert cli("index", "/example/docs/ferry.txt", *options)[0] == 0
    assert (len(contents(folder)), holders(folder, b"takes an hour")) == (3, set())


def test_a_file_is_read_again_when_the_readers_have_changed(index, docs, monkeypatch):
    (docs / "a.txt").write_text(A)
    index()
    monkeypatch.setattr(scan, "read_file", lambda path: [Document(str(path), "", B)])
    assert "0 added, 0 removed" in index()[1]
    monkeypatch.setattr(ledger, "READING", ledger.READING + 1)
    assert "1 added, 1 removed" in index()[1]
