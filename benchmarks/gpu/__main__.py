"""Check and time the GPU back end: python -m benchmarks.gpu [--shape Qwen3-1.7B]

Without a GPU it takes a tiny model, and only shows that it runs. The kernels then run in Triton's
interpreter if TRITON_INTERPRET=1 is set, and otherwise the CPU's own back end runs the model.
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
from prefetch_rag.engine.components import Components
from prefetch_rag.model.backends.gpu.devices import is_interpreted
from prefetch_rag.model.backends.modules import ModuleBackend

# A context is so many chunks of so many tokens.
CONTEXTS, TINY_CONTEXTS = ((1, 200), (5, 200), (10, 500)), ((2, 40),)
SHAPE, DEVICE = ("Llama-3.1-8B", "cuda") if torch.cuda.is_available() else ("tiny", "cpu")


class OnModules(PredictivePrefetchLLM):
    def _components(self) -> Components:
        return Components(backends=[ModuleBackend])


def main(
    shape: str = typer.Option(SHAPE, help=f"One of {', '.join(SHAPES)}."),
    device: str = DEVICE,
) -> None:
    if shape not in SHAPES:
        raise typer.BadParameter(f"there is no shape {shape!r}")
    is_tiny = shape == "tiny"
    if device == "cpu" and not is_tiny:
        raise typer.BadParameter("without a GPU, only --shape tiny can be run")
    contexts = [make_chunks(*size) for size in (TINY_CONTEXTS if is_tiny else CONTEXTS)]
    model, tokens = make_model(SHAPES[shape], torch.device(device)), 2 if is_tiny else 64
    with TemporaryDirectory() as store:
        if is_interpreted():  # the quick fit would take it several minutes
            OnModules(model=model, tokenizer=make_tokenizer(), store=store).prebuild(
                contexts[0][:1]
            )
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
