"""What a user gets from an install."""

import subprocess
import sys

import pytest

FOR_OTHER_JOBS = {
    *("bm25s", "bs4", "chromadb", "clevercsv", "fastapi", "fsspec", "llguidance", "mammoth"),
    *("markdownify", "peft", "pypdfium2", "ray", "rich", "semantic_text_splitter"),
    *("sentence_transformers", "sklearn", "typer", "xberg"),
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
