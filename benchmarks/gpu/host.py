"""Time what the host adds to a GPU's work, on any machine: python -m benchmarks.gpu.host

The model has the KV of Llama 3.1 8B. The public class runs on the Triton back end, whose launches
are left out: the device would carry them out, and each step answers with a random token.
"""

import random
import time
from statistics import median
from typing import Any, Self

import torch
from torch import Tensor

from benchmarks.gpu.models import (
    SHAPES,
    WORDS,
    make_chunks,
    make_model,
    make_prompt,
    make_tokenizer,
)
from benchmarks.output import print_table, run
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag.engine.components import Components
from prefetch_rag.model.backends.base import LoadRequest
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.backends.gpu.backend import TritonBackend
from prefetch_rag.model.backends.gpu.devices import Device
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.util.files import cache_dir

# The rest of the model is narrow, so that a CPU can build the chunks.
SHAPE = SHAPES["Llama-3.1-8B"]._replace(
    hidden_size=64, intermediate_size=64, num_attention_heads=8, vocab_size=WORDS
)
CHUNK_TOKENS, CHUNKS, TOKENS, REPEATS = 500, (2, 10, 30), 200, 15

launches: list[float] = []


class HostOnly(TritonBackend):
    @classmethod
    def load(cls, request: LoadRequest) -> Self:
        backend = cls(request.model, Device("no device", 0, 0))
        backend.capabilities = ModuleBackend.load(request).capabilities
        best_tokens = backend.runner.network.summaries.numpy()[:, 0]

        def launch(array: Tensor, rows: int) -> None:
            launches.append(time.perf_counter())
            best_tokens[:] = random.randrange(256, 2000)

        vars(backend.runner)["_launch"], backend._place = launch, lambda *_: None
        return backend


class OnHostOnly(PredictivePrefetchLLM):
    def _components(self) -> Components:
        return Components(backends=[HostOnly])


def main() -> None:
    settings: dict[str, Any] = {
        "model": make_model(SHAPE, torch.device("cpu")),
        "tokenizer": make_tokenizer(),
        "store": cache_dir() / "benchmarks" / "host",
        "memory_cap_mb": 2400,
    }
    chunks = make_chunks(max(CHUNKS), CHUNK_TOKENS)
    PredictivePrefetchLLM(**settings).prebuild(chunks)
    llm, rows = OnHostOnly(**settings), []
    for count in CHUNKS:
        runs = [_times(llm, chunks[:count]) for _ in range(1 + REPEATS)]
        first, later = (1000 * median(each) for each in zip(*runs[1:], strict=True))
        rows.append((count * CHUNK_TOKENS, f"{first:.1f} ms", f"{later:.2f} ms"))
    print(f"{cpu_name()}; the median of {REPEATS} calls.")
    print_table(["Stored tokens", "To the first step", "Each later token"], rows)


def _times(llm: PredictivePrefetchLLM, chunks: list[str]) -> tuple[float, float]:
    prompt = make_prompt(chunks)
    launches.clear()
    began = time.perf_counter()
    report = llm.invoke(prompt, max_new_tokens=TOKENS).response_metadata["prefetch_rag"]
    assert report["reused_tokens"] > len(chunks) * CHUNK_TOKENS / 2, report["notes"]
    later = launches[-TOKENS // 2 :]
    return launches[0] - began, (later[-1] - later[0]) / (len(later) - 1)


if __name__ == "__main__":
    run(main)
