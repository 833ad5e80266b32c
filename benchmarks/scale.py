"""This benchmark shows whether the first token waits longer as the store grows.

python -m benchmarks.scale FOLDER
"""

import shutil
import time
from pathlib import Path
from statistics import median

from benchmarks.cases import answer, make_cases, make_engine, open_engine
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import WORK
from benchmarks.scoring import ratio_text
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import entry_path

SIZES = (1_000, 100_000)


def main(data: Path, model: str = DEFAULT_MODEL, questions: int = 12) -> None:
    cases = make_cases(data, "test", questions)
    built = make_engine(model, cases)
    real = {ChunkKey.of(chunk.text) for case in cases for chunk in case.chunks}
    engines, opening_s = [], []
    for size in SIZES:
        shutil.rmtree(WORK / f"kv-{size}", ignore_errors=True)
        model_store = make_engine(model, cases[:1], store=f"kv-{size}").upkeep.model_folder
        # Only the names of the other entries are ever read, so empty files stand in for them.
        for key in (*real, *(ChunkKey.of(f"{n} " * 200) for n in range(size - len(real)))):
            (path := entry_path(model_store, key)).parent.mkdir(exist_ok=True)
            path.write_bytes(
                entry_path(built.upkeep.model_folder, key).read_bytes() if key in real else b""
            )
        began = time.perf_counter()
        engines.append(open_engine(model, store=f"kv-{size}"))
        opening_s.append(time.perf_counter() - began)

    answer(built, cases[0], 1)  # warm up the model that they share
    firsts: list[list[float]] = [[] for _ in SIZES]
    for number, case in enumerate(cases):
        for at in (number % 2, 1 - number % 2):
            firsts[at].append(1000 * (answer(engines[at], case, 1)[1].ttft_s or 0))
    print_setup(built)
    print_table(
        ["Entries", "Opening, s", "First call, ms", "Median, ms", "Against the smallest"],
        (
            [size, f"{opened:.1f}", round(ms[0]), round(median(ms)), ratio_text(ms, firsts[0])]
            for size, opened, ms in zip(SIZES, opening_s, firsts, strict=True)
        ),
    )
    for size in SIZES:
        shutil.rmtree(WORK / f"kv-{size}")


if __name__ == "__main__":
    run(main)
