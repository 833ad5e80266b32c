"""Times in bf16, against `generate` and against the memory limit."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import CompileConfig

from benchmarks.gpu.models import Shape, make_ids, make_model
from benchmarks.gpu.rig import Rig, Stored, prompt_of
from prefetch_rag.cli.clock import Clock
from prefetch_rag.model.attention import KERNELS
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.sequence import TunedSequence

TOKENS, CALLS, REPEATS = 32, 8, 3


def against_stock(shape: Shape, device: torch.device) -> bool:
    model = _model(shape, device)
    began = time.perf_counter()
    rig = Rig(model, device)
    print(f"Tuning and self-check: {time.perf_counter() - began:.1f} s")
    chunks = _chunks(rig, shape)
    stock = _times(lambda: _generate(model, [prompt_of(chunks)]))
    _show("Stock", stock, stock)
    for attention in KERNELS:
        own = Rig(model, device, attention)
        _show(f"Ours, {attention} attention", _ours(own, chunks), stock)

    sequence = TunedSequence(rig.backend)
    loading_s = _seconds(lambda: rig.load(sequence, chunks), device)
    size = sum(tensor.nbytes for each in chunks for tensor in each.tensors.values())
    print(f"Loading {size / 1e6:,.0f} MB of KV from host memory: {1000 * loading_s:.1f} ms")
    limit_s = _step_bytes(model, sequence, chunks) / _bandwidth(device)
    step_s = _ours(rig, chunks)[1]
    print(f"A step takes {step_s / limit_s:.2f}x the memory limit of {1000 * limit_s:.2f} ms")

    calls = [chunks[at % len(chunks) :] + chunks[: at % len(chunks)] for at in range(CALLS)]
    ours_s = _seconds(lambda: rig.answer(calls, TOKENS), device)
    batch_s = _seconds(lambda: _generate(model, list(map(prompt_of, calls))), device)
    print(
        f"{CALLS} calls at once: {ours_s:.2f} s, {batch_s / ours_s:.1f}x sooner than stock's batch"
    )
    return True


def against_compile(shape: Shape, device: torch.device) -> bool:
    model = _model(shape, device)
    rig = Rig(model, device)
    ours = _ours(rig, chunks := _chunks(rig, shape))
    # On a CPU this only shows that the part runs, so nothing is built.
    on_cpu: Any = {"backend": "eager", "mode": None}
    config: Any = CompileConfig(**on_cpu if device.type == "cpu" else {})
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    compiled = _times(lambda: _generate(model, [prompt_of(chunks)], **options))
    _show("Static cache with torch.compile", compiled, compiled)
    _show("Ours", ours, compiled)
    return True


def _model(shape: Shape, device: torch.device) -> Any:
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name(), end="; ")
    print(f"torch {torch.__version__}; {shape.chunks} chunks of {shape.chunk_tokens} tokens")
    return make_model(shape, device, torch.bfloat16)


def _chunks(rig: Rig, shape: Shape) -> list[Stored]:
    return [rig.store(make_ids(shape.chunk_tokens, seed)) for seed in range(shape.chunks)]


def _generate(model: Any, prompts: list[list[int]], **options: Any) -> list[float]:
    ids, clock = torch.tensor(prompts, device=model.device), Clock()
    limits = {"max_new_tokens": TOKENS, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    model.generate(ids, streamer=clock, **limits, **options)
    return clock.ticks[1:]


def _ours(rig: Rig, chunks: list[Stored]) -> tuple[float, float]:
    return _times(lambda: rig.answer([chunks], TOKENS)[0].ticks)


def _times(answer: Callable[[], list[float]]) -> tuple[float, float]:
    """Of the first token and of each later one, after two answers that warm up."""
    runs = [(time.perf_counter(), answer()) for _ in range(2 + REPEATS)][2:]
    later = ((ticks[-1] - ticks[0]) / (len(ticks) - 1) for _, ticks in runs)
    return median(ticks[0] - began for began, ticks in runs), median(later)


def _show(name: str, own: tuple[float, float], peer: tuple[float, float]) -> None:
    first, later = (
        f"{1000 * it:.1f} ms ({its / it:.1f}x)" for it, its in zip(own, peer, strict=True)
    )
    print(f"{name}: first token {first}, each later token {later}", flush=True)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The better of two runs."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _bandwidth(device: torch.device) -> float:
    values = torch.ones(2**30 if device.type == "cuda" else 2**24, device=device)
    return values.nbytes / _seconds(values.sum, device)


def _step_bytes(model: Any, sequence: TunedSequence, chunks: list[Stored]) -> int:
    weights = [*model.model.layers.parameters(), model.lm_head.weight]
    return int(
        sum(it.nbytes for it in weights) + sequence.kv[..., : len(prompt_of(chunks)), :].nbytes
    )
