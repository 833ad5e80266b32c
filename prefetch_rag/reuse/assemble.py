"""Writing stored KV into a sequence: decoded, corrected for its place, and turned to it."""

import torch

from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.drift import Drift, offset_features
from prefetch_rag.reuse.find import ChunkMatch, Run
from prefetch_rag.reuse.move import KVTransfer

# A few layers at a time stay in the CPU's cache through all of torch's passes.
CPU_VALUES_AT_ONCE = 400_000
# A GPU computes the first part of the layers while it loads the next.
GPU_PARTS = 4

Placement = tuple[ChunkMatch, int, Run]


def plan(prompt: Prompt, chunks: list[ChunkMatch], allowed: range) -> list[Placement]:
    """Which stored rows go to which of the `allowed` positions, with each chunk's order."""
    placements = []
    free = allowed.start
    for order, chunk in enumerate(chunks):
        if chunk.entry is None:
            continue
        for at, row, length in chunk.runs(prompt):
            start, stop = max(at, free), min(at + length, allowed.stop)
            if start < stop:
                placements.append((chunk, order, Run(start, row + start - at, stop - start)))
                free = stop
    return placements


def assemble(
    sequence: TunedSequence,
    placements: list[Placement],
    runtime: Runtime,
    drift: Drift,
    question_first: bool,
) -> None:
    assert runtime.rotation
    with sequence.copy_stream.aside():
        moves = []
        for chunk, order, (at, row, length) in placements:
            assert chunk.entry
            move = KVTransfer(
                chunk.entry.content.tensors,
                slice(row, row + length),
                sequence.kv[..., at : at + length, :],
                offset_features(range(row, row + length)),
                drift.shifts(order, question_first),
                *runtime.rotation.tables(torch.arange(at, at + length)),
            )
            if runtime.kernels and move.suits_kernel():
                move.by_kernel(runtime.kernels)
            else:
                moves.append(move)
        if moves:
            _move_by_layer(sequence, moves, runtime.rotation)


def _move_by_layer(sequence: TunedSequence, moves: list[KVTransfer], rotation: Rotation) -> None:
    count, largest = len(sequence.kv), max(move.target[0].numel() for move in moves)
    stride = max(1, CPU_VALUES_AT_ONCE // largest if sequence.kv.is_cpu else count // GPU_PARTS)
    for first in range(0, count, stride):
        layers = slice(first, first + stride)
        for move in moves:
            move.by_torch(rotation, layers)
        sequence.copy_stream.mark_queued(range(count)[layers])
