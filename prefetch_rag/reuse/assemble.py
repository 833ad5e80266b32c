"""Writing stored KV into a sequence: decoded, corrected for its place, and turned to it."""

import torch

from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.prompt import Prompt
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.drift import Drift, place_features
from prefetch_rag.reuse.find import Found, Run

# A few layers at a time stay in the CPU's cache through all the passes below.
CPU_VALUES_AT_ONCE = 400_000

Placement = tuple[Found, int, Run]


def plan(prompt: Prompt, chunks: list[Found], allowed: range) -> list[Placement]:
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
    rotation: Rotation,
    drift: Drift,
    question_first: bool,
) -> None:
    target = sequence.kv
    layer_count, _, heads, _, width = target.shape
    at_once = CPU_VALUES_AT_ONCE if target.is_cpu else target.numel()
    for chunk, order, (at, row, length) in placements:
        assert chunk.entry
        features = place_features(range(row, row + length), order, question_first).to(target.device)
        cos, sin = rotation.tables(torch.arange(at, at + length))
        stride = max(1, at_once // (2 * heads * length * width))
        for first in range(0, layer_count, stride):
            layers = slice(first, first + stride)
            kv = chunk.entry.kv(layers, slice(row, row + length), target.device)
            drift.add_place_(kv, layers, features)
            rotation.turn_(kv[:, 0], cos[layers], sin[layers])
            target[layers, :, :, at : at + length] = kv
