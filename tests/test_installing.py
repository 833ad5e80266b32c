"""What a user gets from an install."""

import subprocess
import sys

import pytest


def test_help_loads_nothing_heavy():
    code = "import sys, prefetch_rag.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "transformers", "chromadb"} & set(loaded)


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
