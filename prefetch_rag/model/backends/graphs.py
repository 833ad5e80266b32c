"""This module records CUDA graphs, and replays the modules' short steps as graphs.

Without them, a small model on a GPU mostly waits for Python.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.attention import Step
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.placement import device_of, is_dispatched
from prefetch_rag.model.positions import UNLIMITED, fixed_rope_length

MAX_ROWS = 9
MIN_SPAN = 1024
TOLERANCE = 0.1

Forward = Callable[[Tensor, list[Step]], Tensor]
Replay = Callable[[], Tensor]


_recording = threading.Lock()


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Give the graph that is recorded here a cuBLAS workspace of its own.

    Graphs that were recorded on one stream share its workspace, and the end of any of them frees it
    under the others. torch hands out its few streams in turn, so a new one is no cure. Without a
    workspace at its start, a graph makes one in its own pool, which it keeps.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def record_on_cuda(works: list[Replay], device: torch.device) -> list[Replay]:
    """Record a graph of each work.

    They share their memory, so one's result lasts only until another is replayed.
    """
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
    replays: list[Replay] = []
    for work in works:
        graph = torch.cuda.CUDAGraph()
        with (
            _recording,
            _own_workspace(),
            torch.cuda.device(device),
            # This restores the thread's stream even if the recording fails.
            torch.cuda.stream(stream),
            # Older versions of torch keep tensors from the first recording, and write to them in
            # later ones. As inference tensors, they would make the user's own recordings fail.
            torch.inference_mode(False),
            # An embedder may be using the GPU from a fetch's thread.
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            torch.inference_mode(),
        ):
            replays.append(partial(_replay, graph, device, work()))
    return replays


def _replay(graph: torch.cuda.CUDAGraph, device: torch.device, result: Tensor) -> Tensor:
    with torch.cuda.device(device):
        graph.replay()
    return result


RECORDERS = {"cuda": record_on_cuda}


def can_record(model: Any) -> bool:
    """Say whether a model's steps can be recorded as graphs.

    Experts, offloading and changing positions need the host, which no graph can hold.
    """
    return (
        device_of(model).type in RECORDERS
        and not is_dispatched(model)
        and fixed_rope_length(model.config) == UNLIMITED
        and not any("experts" in name for name, _ in model.named_modules())
    )


class FixedStep(Step):
    """This step sees a fixed span through a mask, so that only `index` differs between runs."""

    span: int

    def blocks(
        self, window: int | None, query: Tensor, kv_heads: int
    ) -> list[tuple[slice, slice, Tensor | None]]:
        if window not in self._blocks:
            self.windows.add(window)
            rows, seen = slice(None), slice(0, self.span)
            self._blocks[window] = [(rows, seen, self._mask(rows, seen, window, query, kv_heads))]
        return self._blocks[window]

    def run(self, forward: Forward, tokens: Tensor) -> Tensor:
        self._blocks.clear()
        return forward(tokens, [self])


class _Graph(NamedTuple):
    tokens: Tensor
    step: FixedStep
    replay: Replay


class Graphs:
    """These are one cache's graphs. It must hold no NaN, as a masked value is still multiplied."""

    def __init__(self, forward: Forward, cache: KVCache) -> None:
        self._forward = forward
        # The copy has the same memory, but does not keep the original alive.
        self._cache = copy.copy(cache)
        self._graphs: dict[tuple[int, int], _Graph] = {}

    def replay(self, tokens: list[int], step: Step) -> Tensor:
        """Return the logits of every row, or raise `RuntimeError` if recording the step fails."""
        positions = step.positions
        span = min(max(MIN_SPAN, 1 << positions[-1].bit_length()), self._cache.capacity)
        if (graph := self._graphs.get(shape := (len(tokens), span))) is None:
            graph = self._graphs[shape] = self._record(tokens, positions, span)
        graph.tokens.copy_(torch.tensor(tokens))
        graph.step.index.copy_(torch.tensor(positions))
        step.queries, step.hidden = graph.step.queries, graph.step.hidden
        step.windows.update(graph.step.windows)
        return graph.replay().clone()

    def _record(self, tokens: list[int], positions: list[int], span: int) -> _Graph:
        usual = Step(self._cache, positions, None, scored=len(tokens))
        step = FixedStep(self._cache, positions, None, scored=len(tokens))
        step.span, ids = span, torch.tensor(tokens, device=step.index.device)
        expected, work = self._forward(ids, [usual]), partial(step.run, self._forward, ids)
        work()  # what is set up at first use must not be recorded
        (replay,) = RECORDERS[ids.device.type]([work], ids.device)
        replay().zero_()  # a graph that recorded nothing must not pass on what was left there
        if not (replay() - expected).norm() <= TOLERANCE * expected.norm():
            raise RuntimeError("a graph's scores differ from the step's")
        return _Graph(ids, step, replay)
