"""What a user gets from an install."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from prefetch_rag.errors import how_to_install

ROOT = next(it for it in Path(__file__).parents if (it / "pyproject.toml").exists())

FOR_FILES = ("bs4", "lxml", "mammoth", "markdownify", "openpyxl", "pptx", "pypdfium2")
FOR_OTHER_JOBS = {
    *(
        "bm25s",
        "bs4",
        "chromadb",
        "clevercsv",
        "fastapi",
        "fsspec",
        "gguf",
        "llguidance",
        "mammoth",
    ),
    *("markdownify", "peft", "pypdfium2", "ray", "rich", "semantic_text_splitter"),
    *("sentence_transformers", "sklearn", "typer"),
}


def test_help_loads_nothing_heavy():
    code = "import sys, prefetch_rag.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "transformers", "chromadb"} & set(loaded)


def test_an_llm_loads_nothing_that_only_other_jobs_need(tiny_folder, store):
    """The frameworks and transformers import some of these themselves, so this asks who does."""
    code = f"""
import builtins
real = builtins.__import__
def noting(name, globals=None, *rest, **options):
    if "prefetch_rag" in (globals or dict()).get("__name__", ""):
        print(name.partition(".")[0])
    return real(name, globals, *rest, **options)
builtins.__import__ = noting
import langchain_prefetch_rag, llama_index_prefetch_rag
for plugin in (langchain_prefetch_rag, llama_index_prefetch_rag):
    plugin.PredictivePrefetchLLM(model={str(tiny_folder)!r}, store={str(store)!r}, dtype="float32")
"""
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "transformers" in imported
    assert not imported & FOR_OTHER_JOBS


@pytest.mark.parametrize(
    ("framework", "package", "extra"),
    [
        ("langchain_core", "langchain_prefetch_rag", "langchain"),
        ("llama_index", "llama_index_prefetch_rag", "llama-index"),
    ],
)
def test_an_integration_without_its_framework_names_the_extra(framework, package, extra):
    code = f"import sys; sys.modules[{framework!r}] = None; import {package}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.rstrip().endswith(f"prefetch-rag[{extra}]")


def test_the_version_is_that_of_the_project(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version") == (0, f"prefetch-rag {version}\n", "")


@pytest.mark.parametrize(
    ("origin", "target"),
    [
        ({}, '".[files]"'),
        ({"url": "file:///a%20b", "dir_info": {}}, '"prefetch-rag[files] @ file:///a%20b"'),
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, '-e "/a b[files]"'),
        (
            {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": "1f"}},
            '"prefetch-rag[files] @ git+https://example.org/a.git@1f"',
        ),
    ],
)
def test_an_extra_is_installed_from_where_the_package_came(tmp_path, monkeypatch, origin, target):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distributions", lambda **_: [metadata.Distribution.at(tmp_path)])
    assert f"`pip install {target}`" in how_to_install("files")


def test_only_some_kinds_of_file_need_the_extra(tmp_path):
    contents = {"txt": "One", "csv": "a,b\n1,2", "json": "[1]", "jsonl": '{"text": "One"}'}
    contents |= dict.fromkeys(("pdf", "docx", "xlsx", "pptx", "epub", "html"), "One")
    for kind, content in contents.items():
        (tmp_path / f"a.{kind}").write_text(content)
    code = f"""
import sys, pathlib
sys.modules.update(dict.fromkeys({FOR_FILES!r}))
from prefetch_rag.corpus.scan import Scan
scan = Scan([pathlib.Path({str(tmp_path)!r})], embedder=None)
print(len(scan.passages), sum("`pip install " in it and "[files]" in it for it in scan.problems))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["4", "6"]


@pytest.mark.slow
def test_every_module_imports_without_posix_or_the_extras_for_files_and_training():
    """The libraries load first, since on this system they may well use what Windows lacks."""
    code = f"""
import importlib, mmap, os, pkgutil, signal, sys
sys.modules.update(dict.fromkeys({(*FOR_FILES, "peft")!r}))
def load_all():
    for top in ("prefetch_rag", "langchain_prefetch_rag", "llama_index_prefetch_rag"):
        for module in pkgutil.walk_packages(importlib.import_module(top).__path__, top + "."):
            try:
                module.name.endswith("__main__") or importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if not (".corpus." in module.name and error.name.startswith({FOR_FILES!r})):
                    raise
load_all()
for name in [it for it in sys.modules if "prefetch_rag" in it]:
    del sys.modules[name]
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "readline", "resource", "termios"]))
lacking = {{
    os: "fork getuid killpg nice register_at_fork sched_getaffinity statvfs sysconf uname "
    "O_DIRECTORY O_NOFOLLOW O_NONBLOCK RTLD_GLOBAL RTLD_NOLOAD",
    mmap: "MADV_HUGEPAGE MAP_ANONYMOUS MAP_PRIVATE PROT_READ",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1",
}}
for module, names in lacking.items():
    for name in names.split():
        vars(module).pop(name, None)
load_all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
