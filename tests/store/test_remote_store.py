"""A store behind a URL, on a real S3 server. Each "machine" has a cache folder of its own."""

import os
import shutil
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchRagError
from prefetch_rag.reuse.building import background
from prefetch_rag.reuse.calibration.fitter import QuickFitter
from prefetch_rag.store import remote_model_store, remote_store, transfers
from prefetch_rag.store.model_store import QUICK_FIT, write_calibration
from prefetch_rag.store.tensor_file import TensorFile
from tests.helpers import ask, documents, entries, faults, hits, rag_prompt, retriever_of, until
from tests.seams import model_of
from tests.servers import BIN, HOST, free_port, running
from tests.tiny import A, B, C

MINIO = shutil.which("minio", path=f"{BIN.parent / 's3' / 'bin'}{os.pathsep}{os.environ['PATH']}")
LOGIN = {"key": "tester", "secret": "only-for-tests"}
PROMPT = rag_prompt(B, A)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    if not MINIO:
        pytest.skip("needs an S3 server: `make s3` installs conda-forge's minio-server")
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    env = {"MINIO_ROOT_USER": LOGIN["key"], "MINIO_ROOT_PASSWORD": LOGIN["secret"]}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    with running([MINIO, "server", folder / "data", "--address", f"{HOST}:{port}"], port, env):
        yield port


def point_s3_at(monkeypatch, port):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(fsspec.config.conf, "s3", LOGIN | {"endpoint_url": f"http://{HOST}:{port}"})


@pytest.fixture(params=["s3", "file"])
def url(request, monkeypatch, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/shared [disk]"
    point_s3_at(monkeypatch, request.getfixturevalue("minio"))
    bucket = uuid.uuid4().hex

    def is_made():  # the port opens before the server is ready
        with suppress(OSError):
            fsspec.filesystem("s3").mkdir(bucket)
            return True

    until(is_made)
    return f"s3://{bucket}/kv"


@pytest.fixture
def machine(make_llm, monkeypatch, tmp_path):
    def start(name, url, **options):
        monkeypatch.setattr(remote_store, "cache_of", lambda _: tmp_path / name)
        return make_llm(store=url, **options)

    return start


def remote_files(url, part="/chunks/"):
    system, root = fsspec.url_to_fs(url, use_listings_cache=False)
    return system, [name for name in system.find(root) if part in name]


def bound_to(llm, **texts):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(**texts)))
    bound = llm.with_retriever(retriever)
    retriever.invoke("What was the total?")
    return bound


def test_another_machine_answers_as_from_a_folder_and_builds_nothing(machine, url, make_llm):
    (local := make_llm()).prebuild(documents(a=A, b=B))
    assert machine("first", url).prebuild(documents(a=A, b=B, c=C)).built == 3
    second = machine("second", url)
    text, report = ask(second, PROMPT)
    assert (hits(report), faults(report)) == ([("b", True), ("a", True)], [])
    assert text == ask(local, PROMPT)[0]
    assert second.prebuild(documents(a=A, b=B, c=C)).already_stored == 3
    assert len(entries(second._engine.upkeep.store_path)) == 2  # only what it needed was copied


def test_a_store_too_large_to_list_serves_what_a_retriever_names(machine, url, monkeypatch):
    machine("first", url).prebuild(documents(a=A, b=B))
    monkeypatch.setattr(remote_model_store, "MAX_LISTED", 0)
    second = machine("second", url, prefetch={"mode": "off"})
    assert "too large to list" in ask(second, PROMPT)[1].notes[0]
    assert hits(ask(bound_to(second, a=A, b=B), PROMPT)[1]) == [("b", True), ("a", True)]


def test_forgetting_reaches_the_store_and_every_cache(machine, url, tmp_path):
    machine("first", url).prebuild(documents(a=A, b=B))
    assert machine("second", url).forget(["a"]) == 1
    assert (len(remote_files(url)[1]), len(remote_files(url, "/aliases/")[1])) == (1, 2)
    assert hits(ask(machine("first", url), PROMPT)[1]) == [("b", True)]
    assert len(entries(tmp_path / "first")) == 1


def test_a_running_machine_follows_a_forget_and_does_not_undo_it(machine, url, monkeypatch):
    monkeypatch.setattr(remote_model_store, "SYNC_EVERY_S", 0.05)
    monkeypatch.setattr(background, "PAUSE_S", 0)
    first, second = machine("first", url), machine("second", url, build_misses=True)
    second.prebuild(documents(a=A))
    monkeypatch.setattr(background, "require_free_disk", lambda _: first.forget(["a", "b"]))
    ask(bound_to(second, b=B), rag_prompt(B))
    second._engine.upkeep.wait_for_builds()
    assert remote_files(url)[1] == []
    until(lambda: not entries(second._engine.upkeep.store_path))


def test_a_damaged_entry_is_a_miss_and_is_replaced_for_all(machine, url):
    machine("first", url).prebuild(documents(a=A))
    system, (name,) = remote_files(url)
    system.pipe_file(name, system.cat_file(name)[:-9])
    second = machine("second", url, build_misses=True)
    assert [each.reason for each in ask(second, PROMPT)[1].chunks] == ["its file is damaged"]
    second._engine.upkeep.wait_for_builds()
    assert hits(ask(machine("third", url), PROMPT)[1]) == [("a", True)]


def test_machines_that_calibrated_differently_agree_on_one(machine, url):
    first, second = machine("first", url), machine("second", url)
    tensors, metadata = QuickFitter(model_of(second), None).result().content
    folder = second._engine.upkeep.model_folder
    write_calibration(
        folder / QUICK_FIT, folder.name, TensorFile(tensors, metadata | {"on": "another"})
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda llm, text: llm.prebuild([text]), [first, second], [A, B]))
    assert [hit for _, hit in hits(ask(machine("third", url), PROMPT)[1])] == [True, True]


@pytest.mark.parametrize("is_silent", [True, False], ids=["silent", "refusing"])
def test_an_unreachable_store_is_a_reported_miss(machine, make_llm, monkeypatch, is_silent):
    monkeypatch.setattr(transfers, "TRANSFER_TIMEOUT_S", 2)
    with socket.socket() as server:
        server.bind((HOST, 0))
        if is_silent:
            server.listen()
        point_s3_at(monkeypatch, server.getsockname()[1])
        llm = machine("alone", "s3://bucket/kv", prefetch={"mode": "off", "timeout_s": 0.2})
        text, report = ask(bound_to(llm, a=A), rag_prompt(A))
        assert text == ask(make_llm(), rag_prompt(A))[0]
        assert report.chunks[0].reason.startswith("the store s3://bucket/kv ")
        assert report.notes[0].startswith("the store s3://bucket/kv ")
        with pytest.raises(PrefetchRagError, match="s3://bucket/kv failed"):
            llm.prebuild([A])


def test_a_url_is_checked_and_shown_without_its_password(make_llm):
    with pytest.raises(PrefetchRagError, match="store nothing://host/kv: Protocol not known"):
        make_llm(store="nothing://user:secret@host/kv")
    assert "secret" not in str(make_llm(store="memory://user:secret@host/kv")._identifying_params)


def test_a_mistyped_bucket_is_named(minio, machine, monkeypatch):
    point_s3_at(monkeypatch, minio)
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A)))
    llm = machine("a", "s3://no-such-bucket/kv", retriever=retriever)
    retriever.invoke("What was the total?")
    assert "there is no bucket 'no-such-bucket'" in ask(llm, PROMPT)[1].chunks[0].reason
    with pytest.raises(PrefetchRagError, match="there is no bucket"):
        llm.prebuild([A])


def test_a_file_system_that_takes_no_options_serves(machine, tmp_path):
    class Strict(LocalFileSystem):
        """As SFTP's, which hands its options to a client that refuses them."""

        protocol = "strict"

        def __init__(self):
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("strict://"))

    fsspec.register_implementation("strict", Strict, clobber=True)
    machine("a", url := f"strict://{tmp_path}/shared").prebuild(documents(a=A))
    assert hits(ask(machine("b", url), PROMPT)[1]) == [("a", True)]
