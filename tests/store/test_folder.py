"""The KV folder: building, damage and deleting."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.util.escapes import one_line
from tests.helpers import ask, documents, entries, hits, rag_prompt, snapshot
from tests.tiny import A, B, C, stock_text, tiny_model, tiny_tokenizer


def test_prebuild_skips_what_is_stored_and_names_what_it_cannot_store(make_llm, store):
    llm = make_llm()
    assert llm.prebuild(iter(documents(a=A, b=B))).built == 2
    files = snapshot(store)
    report = llm.prebuild(documents(a=A, empty=" ", long=C * 100))
    assert (report.built, report.already_stored) == (0, 1)
    assert "shorter" in report.skipped["empty"]
    assert "longer" in report.skipped["long"]
    assert snapshot(store) == files


def test_an_entry_is_a_private_versioned_safetensors_file_with_its_text(make_llm, store):
    make_llm().prebuild([A])
    (entry,) = entries(store)
    with safe_open(entry, "pt") as file:
        assert (file.metadata()["format"], file.metadata()["text"]) == ("prefetch-rag/1", A)
    assert entry.stat().st_mode & 0o077 == store.stat().st_mode & 0o077 == 0


def flip_a_bit(data):
    return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (flip_a_bit, "damaged"),
        (lambda data: data.replace(b"prefetch-rag/1", b"prefetch-rag/9"), "prefetch-rag/9"),
    ],
    ids=["empty", "truncated", "one bit", "a later format"],
)
def test_a_spoilt_entry_is_a_reported_miss_until_it_is_built_again(make_llm, store, spoil, reason):
    model = tiny_model()
    llm = make_llm(model)
    llm.prebuild(documents(a=A))
    llm.invoke(rag_prompt(A))
    (entry,) = entries(store)
    spoilt = store / "spoilt"
    spoilt.write_bytes(spoil(entry.read_bytes()))
    spoilt.replace(entry)

    text, report = ask(llm, rag_prompt(A))
    assert text == stock_text(model, tiny_tokenizer(), rag_prompt(A), 12)
    assert reason in report.chunks[0].reason
    assert llm.prebuild(documents(a=A)).built == 1


def test_an_entry_under_another_chunks_name_is_a_miss(make_llm, store):
    llm = make_llm()
    llm.prebuild([A, B])
    shutil.copy(*entries(store))
    reasons = [chunk.reason for chunk in ask(llm, rag_prompt(A, B))[1].chunks if not chunk.hit]
    assert reasons == ["its file holds another model's or another chunk's KV"]


def test_entries_are_not_used_without_the_calibration_that_they_were_built_with(make_llm, store):
    make_llm().prebuild([A])
    next(store.rglob("drift.safetensors")).unlink()
    llm = make_llm()
    assert "calibration" in ask(llm, rag_prompt(A))[1].chunks[0].reason
    llm.prebuild([A])
    assert ask(llm, rag_prompt(A))[1].chunks[0].hit


def test_another_models_calibration_is_never_used(make_llm, store):
    make_llm().prebuild([A])
    (ours,) = store.rglob("drift.safetensors")
    make_llm(tiny_model(seed=1)).prebuild([A])
    shutil.copy(*set(store.rglob("drift.safetensors")) - {ours}, ours)
    assert make_llm().prebuild([A]).already_stored == 1  # its own is restored, and still fits


def test_forget_deletes_what_a_killed_write_left(make_llm, store):
    llm = make_llm()
    llm.prebuild(documents(a=A))
    (entry,) = entries(store)
    entry.rename(entry.with_name(f".writing-{entry.name}x1y2"))
    llm.forget(["a"])
    assert list(entry.parent.iterdir()) == []


def test_what_another_llm_stores_is_seen_at_once(make_llm):
    reader = make_llm()
    assert hits(ask(reader, rag_prompt(A))[1]) == []
    make_llm().prebuild(documents(a=A))
    assert hits(ask(reader, rag_prompt(A))[1]) == [("a", True)]


def test_forget_deletes_every_version_for_every_model(make_llm, store):
    llm, other = make_llm(), make_llm(tiny_model(seed=1))
    llm.prebuild([*documents(a=A, b=B), *documents(a=A + " Edited.")])
    other.prebuild(documents(a=A))
    llm.invoke(rag_prompt(A))
    other.invoke(rag_prompt(A))

    assert llm.forget(["a", "never stored"]) == 3
    assert not any(A[:40].encode() in path.read_bytes() for path in snapshot(store))
    for each in (llm, other):
        assert ask(each, rag_prompt(A))[1].reused_tokens < len(A) / 10
    assert hits(ask(llm, rag_prompt(B))[1]) == [("b", True)]


def test_an_id_is_never_a_path(make_llm, store):
    llm, id = make_llm(), "../../outside/" + "x" * 500
    llm.prebuild(documents(**{id: A}))
    assert list(store.parent.iterdir()) == [store]
    assert hits(ask(llm, rag_prompt(A))[1]) == [(id, True)]
    assert llm.forget([id]) == 1


def test_a_report_with_any_id_is_json(make_llm):
    llm, id = make_llm(), "a\nSupported\ud800"
    built = llm.prebuild([Chunk.of(A, id), Chunk.of("short", id + "2")])
    assert list(json.loads(built.model_dump_json())["skipped"]) == ["a\nSupported\ufffd2"]
    report = ask(llm, rag_prompt(A))[1]
    assert report.chunks[0].id == id
    assert json.loads(report.model_dump_json())["chunks"][0]["id"] == "a\nSupported\ufffd"
    assert one_line(id) == r"a\nSupported\ud800"


def test_a_folder_that_may_not_be_read_is_named(make_llm, store, monkeypatch):
    stat = Path.stat

    def refusing(path, **options):  # the tests may run as root, whom no mode stops
        if path == store:
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", refusing)
    with pytest.raises(PrefetchRagError, match=f"may not use {store}.*PREFETCH_RAG_CACHE"):
        make_llm()
