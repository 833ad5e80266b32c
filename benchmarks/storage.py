"""What each codec costs, how fast KV is built, and what an exact prefix on disk saves.

python -m benchmarks.storage FOLDER
"""

import shutil
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean

from benchmarks.cases import Case, answer, make_cases, make_engine, reference
from benchmarks.data import Split
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import WORK
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.stock import Stock
from prefetch_rag.model.text.chat import Message
from prefetch_rag.store.codecs import CODECS
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import entry_path

SCRATCH = "kv-scratch"
EXACT_PROMPTS = 6


def main(
    data: Path, model: str = DEFAULT_MODEL, questions: int = 24, split: Split = "test"
) -> None:
    cases = make_cases(data, split, questions)
    engine = make_engine(model, [])
    stock = Stock(model, engine.device, cases[0].messages)
    print_setup(engine, stock.model.dtype)
    print_table(
        ["Codec", "Bytes a token", "Load, ms a chunk", "Build, ms a token", "KL"],
        [_codec(model, codec, cases) for codec in ("lossless", "int8", "compact")],
    )
    _exact(model, stock, cases[: EXACT_PROMPTS + 1])
    shutil.rmtree(WORK / SCRATCH)


def _codec(model: str, codec: str, cases: list[Case]) -> list[object]:
    shutil.rmtree(WORK / SCRATCH, ignore_errors=True)
    engine = make_engine(model, [], store=SCRATCH, codec=codec)
    chunks = list({chunk.text: chunk for case in cases for chunk in case.chunks}.values())
    keys = [ChunkKey.of(chunk.text) for chunk in chunks]
    model_store = Store(engine.store_path).model_store(engine.model_folder.name, hot_bytes=2**32)

    start = time.perf_counter()
    engine.prebuild(chunks, len(chunks))
    built = time.perf_counter()
    for key in keys:
        CODECS[codec].decode(model_store.read(key).content.tensors, slice(None))
    loaded = time.perf_counter()

    tokens = sum(len(model_store.read(key).ids) for key in keys)
    size = sum(entry_path(model_store.path, key).stat().st_size for key in keys)
    kl = mean(reference(engine, case).divergence_of(engine, case) for case in cases)
    load_ms, build_ms = 1000 * (loaded - built) / len(keys), 1000 * (built - start) / tokens
    return [codec, size // tokens, f"{load_ms:.0f}", f"{build_ms:.2f}", f"{kl:.3f}"]


def _exact(model: str, stock: Stock, cases: list[Case]) -> None:
    """Each case's chunks are asked the next case's question, then that chat goes on."""
    engine = make_engine(model, [], store=SCRATCH, reuse="exact", memory_cap_mb=0)
    times: dict[str, list[tuple[int, float, float]]] = {"Second question": [], "Next turn": []}
    for case, other in pairwise(cases):
        first = replace(case, template="context first", is_shuffled=False)
        second, turn = replace(first, question=other.question), replace(first)
        reply = Message("assistant", answer(engine, first)[0])
        turn.messages = [*first.messages, reply, Message("user", other.question.text)]
        for name, asked in zip(times, (second, turn), strict=True):
            report, theirs = answer(engine, asked, 1)[1], stock.answer(asked.messages, 1)
            firsts = theirs.first_token_s or 0, report.ttft_s or 0
            times[name].append((report.prompt_tokens, *firsts))
    rows = []
    for name, measured in times.items():
        tokens, stock_s, ours_s = map(mean, zip(*measured, strict=True))
        ratio, per_token = f"{stock_s / ours_s:.1f}x", f"{1000 * stock_s / tokens:.2f}"
        rows.append(
            [name, round(tokens), round(1000 * stock_s), round(1000 * ours_s), ratio, per_token]
        )
    print_table(["Exact", "Tokens", "Stock, ms", "Ours, ms", "Ratio", "Stock, ms a token"], rows)


if __name__ == "__main__":
    run(main)
