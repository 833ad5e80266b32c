"""This module estimates the time and the disk that a build takes, from a sample of its chunks."""

from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.reuse.building.builder import ChunkBuilder, TokenisedChunk

SAMPLE = 200


class Estimate(NamedTuple):
    bytes: float
    seconds: float


def estimate(builder: ChunkBuilder, chunks: list[Chunk]) -> Estimate:
    sample = chunks[:: len(chunks) // SAMPLE + 1]
    fit = [it for it in map(builder.tokenise, sample) if isinstance(it, TokenisedChunk)]
    if not fit:
        return Estimate(0, 0)
    mean = sum(len(it.ids) for it in fit) / len(fit)
    typical = min(fit, key=lambda it: abs(len(it.ids) - mean))
    times = len(chunks) * len(fit) / len(sample) * mean / len(typical.ids)
    return Estimate(*(cost * times for cost in builder.try_out(typical)))
