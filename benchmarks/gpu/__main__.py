"""Check and time the GPU back end: python -m benchmarks.gpu [--shape Qwen3-1.7B]

Without a GPU, `--shape tiny` shows that it runs, on the CPU's own back end.
"""

import time
from tempfile import TemporaryDirectory

import torch
import typer

from benchmarks.gpu.checks import check
from benchmarks.gpu.models import SHAPES, make_chunks, make_model, make_tokenizer
from benchmarks.gpu.timings import Timings
from benchmarks.output import print_setup, run
from langchain_prefetch_rag import PredictivePrefetchLLM

# A context is so many chunks of so many tokens.
CONTEXTS, TINY_CONTEXTS = ((1, 200), (5, 200), (10, 500)), ((2, 40),)


def main(
    shape: str = typer.Option("Llama-3.1-8B", help=f"One of {', '.join(SHAPES)}."),
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
) -> None:
    if shape not in SHAPES:
        raise typer.BadParameter(f"there is no shape {shape!r}")
    is_tiny = shape == "tiny"
    if device == "cpu" and not is_tiny:
        raise typer.BadParameter("without a GPU, only --shape tiny can be run")
    contexts = [make_chunks(*size) for size in (TINY_CONTEXTS if is_tiny else CONTEXTS)]
    model, tokens = make_model(SHAPES[shape], torch.device(device)), 2 if is_tiny else 64
    with TemporaryDirectory() as store:
        began = time.perf_counter()
        llm = PredictivePrefetchLLM(model=model, tokenizer=make_tokenizer(), store=store)
        loaded = time.perf_counter()
        print_setup(llm._engine)
        llm.prebuild([chunk for chunks in contexts for chunk in chunks])
        print(
            f"Loading took {loaded - began:.1f} s, building {time.perf_counter() - loaded:.1f} s."
        )
        is_right = check(model, store, contexts[-1], tokens)
        timings = Timings(model, store, repeats=1 if is_tiny else 3)
        timings.first_tokens(contexts)
        timings.later_tokens(contexts[-1], tokens)
    raise typer.Exit(0 if is_right else 1)


if __name__ == "__main__":
    run(main)
