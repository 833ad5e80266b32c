"""This benchmark times `index` and finding chunks as the documents grow, on a tiny random model.

python -m benchmarks.indexing
"""

import random
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

from benchmarks.data import SAMPLE, read_corpus
from benchmarks.output import print_table, run
from benchmarks.tiny import tiny_model
from prefetch_rag.config import Settings
from prefetch_rag.engine.facade import Engine
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.store.folder import Store

WORDS = 40


def main(
    documents: Annotated[list[int] | None, typer.Option(help="1,000 and 10,000.")] = None,
) -> None:
    words, rows = " ".join(each.page_content for each in read_corpus(SAMPLE)).split(), []
    with tempfile.TemporaryDirectory() as work:
        model = tiny_model(Path(work, "model"), layers=2, heads=1)
        Engine(Settings(model=model, store=Path(work, "calibrated"))).upkeep.prebuild([])
        for count in documents or [1_000, 10_000]:
            (docs := Path(work, f"docs-{count}")).mkdir()
            texts = [" ".join(random.Random(n).choices(words, k=WORDS)) for n in range(count)]
            for number, text in enumerate(texts):
                (docs / f"{number}.txt").write_text(text, "utf-8")
            index = Path(work, f"index-{count}")
            first = _index(docs, index, model)
            (docs / "0.txt").write_text("An edited document.")
            again = _index(docs, index, model)
            rows.append([f"{count:,}", *first, *again, _finding_ms(index, texts[1:6])])
    print(cpu_name())
    headings = ["Documents", "First run, s", "Peak MB", "After one edit, s", "Peak MB"]
    print_table([*headings, "Finding 5 chunks in a prompt, ms"], rows)


def _index(docs: Path, index: Path, model: str) -> list[str]:
    command = [sys.executable, "-m", "prefetch_rag", "index", str(docs), "--index", str(index)]
    began = time.perf_counter()
    process, peak = psutil.Popen([*command, "--model", model]), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    if process.returncode:
        raise typer.Exit(1)
    return [f"{time.perf_counter() - began:.0f}", f"{peak >> 20:,}"]


def _finding_ms(index: Path, texts: list[str]) -> str:
    store, prompt = Store(index / "kv"), "\n\n".join(texts)
    model_store = store.model_store(store.model_folders()[0].name, hot_bytes=0)
    assert len(model_store.find(prompt)) == len(texts)
    return f"{1000 * min(timeit.repeat(lambda: model_store.find(prompt), number=1, repeat=50)):.1f}"


if __name__ == "__main__":
    run(main)
