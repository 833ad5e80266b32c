"""Time what the host adds to a GPU's work, on any machine: python -m benchmarks.gpu.host

The public class runs on the Triton back end, with the KV shape of Llama 3.1 8B. What the device
would do is left out: its pages hold no memory, and each step answers with random words, of which
it is sure. So no draft is right, and nothing is repaired during the answer. The first run builds
the chunks.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from math import nan
from statistics import mean, median
from typing import Any, ClassVar, Self

import torch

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
from prefetch_rag import collect_reports
from prefetch_rag.engine.components import Components
from prefetch_rag.model.backends.base import LoadRequest
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.backends.gpu.backend import MIN_ROW_COST, TritonBackend
from prefetch_rag.model.backends.gpu.devices import Device
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.util.files import cache_dir

# The rest of the model is narrow, so that a CPU can build the chunks.
SHAPE = SHAPES["Llama-3.1-8B"]._replace(
    hidden_size=64, intermediate_size=64, num_attention_heads=8, vocab_size=WORDS
)
CHUNK_TOKENS, CHUNKS, TOKENS, REPEATS = 500, (2, 10, 30), 60, 15
STEP_S = 0.003


class Steps:
    """This records when each step was launched, and when its result came back after `wait_s`."""

    wait_s = 0.0
    launched: ClassVar[list[float]] = []
    returned: ClassVar[list[float]] = []


class HostOnly(TritonBackend):
    row_cost = MIN_ROW_COST  # This is a fast GPU's row cost, which makes the drafts longest.

    @classmethod
    def load(cls, request: LoadRequest) -> Self:
        words = [id for id in range(256, 2000) if make_tokenizer().decode(id).strip().isalpha()]
        summaries = torch.tensor([_summary(words) for _ in range(4096)])

        def download(kept: int) -> list[list[float]]:
            if Steps.wait_s:
                time.sleep(Steps.wait_s)
            Steps.returned.append(time.perf_counter())
            first = random.randrange(len(summaries) - kept)
            return summaries[first : first + kept].tolist()

        backend = cls(request.model, Device("no device", 0, 0))
        backend.capabilities = ModuleBackend.load(request).capabilities
        backend._place = lambda *_, **__: None
        # The host only launches the copy of a step's logits, so they need no width.
        network = backend.runner.network
        network.outputs = network.outputs._replace(logits=network.outputs.logits[:, :1].clone())
        vars(backend.runner).update(
            _launch=lambda *_: Steps.launched.append(time.perf_counter()), _download=download
        )
        return backend

    def new_page(self) -> torch.Tensor:
        return torch.empty(self._page_shape, dtype=self.dtype, device="meta")


def _summary(words: list[int]) -> list[float]:
    """Make up what a device says of a row: no choice, no entropy, and four likely tokens."""
    return [nan, 0, *random.sample(words, 4), 0.6, 0.15, 0.08, 0.04]


class OnHostOnly(PredictivePrefetchLLM):
    def _components(self) -> Components:
        return Components(backends=[HostOnly])


def main() -> None:
    settings: dict[str, Any] = {
        "model": make_model(SHAPE, torch.device("cpu")),
        "tokenizer": make_tokenizer(),
        "store": cache_dir() / "benchmarks" / "host",
        "memory_cap_mb": 4096,
        "repair_share": 0.15,  # by default, random weights would get a full prefill
    }
    chunks = make_chunks(max(CHUNKS), CHUNK_TOKENS)
    PredictivePrefetchLLM(**settings).prebuild(chunks)
    torch.set_num_threads(1)  # the few tensors that stand in for the device's need no more
    llm, rows = OnHostOnly(**settings), []
    stream = partial(_stream, llm)
    for count in CHUNKS:
        first, whole, _ = _medians(llm.invoke, chunks[:count], wait_s=0)
        streamed = _medians(stream, chunks[:count], wait_s=0)[1]
        idle = _medians(stream, chunks[:count], STEP_S)[2]
        later = (f"{each:.2f} ms" for each in (whole, streamed, idle))
        rows.append((count * CHUNK_TOKENS, f"{first:.1f} ms", *later))
    print(f"{cpu_name()}; the median of {REPEATS} calls.")
    columns = ["To the first step", "Each later token", "When streamed", "Between its steps"]
    print_table(["Stored tokens", *columns], rows)


def _stream(llm: PredictivePrefetchLLM, prompt: str, **options: Any) -> None:
    for _ in llm.stream(prompt, **options):
        pass


def _medians(answer: Callable[..., object], chunks: list[str], wait_s: float) -> list[float]:
    Steps.wait_s = wait_s
    runs = [_times(answer, chunks) for _ in range(1 + REPEATS)]
    return [1000 * median(each) for each in zip(*runs[1:], strict=True)]


def _times(answer: Callable[..., object], chunks: list[str]) -> tuple[float, float, float]:
    """Return the time to the first launch, from one launch to the next, and from a result to it."""
    prompt = make_prompt(chunks)
    Steps.launched.clear()
    Steps.returned.clear()
    with collect_reports() as reports:
        began = time.perf_counter()
        answer(prompt, max_new_tokens=TOKENS)
    assert reports[0].reused_tokens > len(chunks) * CHUNK_TOKENS / 2, reports[0].notes
    launched, returned = Steps.launched[-TOKENS // 2 :], Steps.returned[-TOKENS // 2 :]
    gaps = (next_one - back for back, next_one in zip(returned, launched[1:], strict=False))
    return Steps.launched[0] - began, (launched[-1] - launched[0]) / len(launched[1:]), mean(gaps)


if __name__ == "__main__":
    run(main)
