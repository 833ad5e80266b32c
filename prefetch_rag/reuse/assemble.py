"""Writing stored KV into a sequence: decoded, corrected for its place, and turned to it."""

import torch

from prefetch_rag.model.kv_transfer import KVTransfer
from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.drift import Drift, offset_features
from prefetch_rag.reuse.planning import PrefillPlan
from prefetch_rag.store.codecs import CODECS

# A few layers at a time stay in the CPU's cache through all of torch's passes.
CPU_VALUES_AT_ONCE = 400_000
# A GPU computes the first part of the layers while it loads the next.
GPU_PARTS = 4


def assemble(sequence: TunedSequence, plan: PrefillPlan, rotation: Rotation, drift: Drift) -> None:
    with sequence.copy_stream.aside():
        transfers = []
        for chunk, (at, row, length, order) in plan.placements:
            assert chunk.entry
            transfer = KVTransfer(
                chunk.entry.content.tensors,
                CODECS[chunk.entry.codec].decode,
                slice(row, row + length),
                sequence.kv[..., at : at + length, :],
                offset_features(range(row, row + length)),
                drift.shifts(order, plan.question_first),
                *rotation.tables(torch.arange(at, at + length)),
            )
            if not sequence.backend.place(transfer):
                transfers.append(transfer)
        if transfers:
            _by_layer(sequence, transfers, rotation)


def _by_layer(sequence: TunedSequence, transfers: list[KVTransfer], rotation: Rotation) -> None:
    count, largest = len(sequence.kv), max(each.target[0].numel() for each in transfers)
    stride = max(1, CPU_VALUES_AT_ONCE // largest if sequence.kv.is_cpu else count // GPU_PARTS)
    for first in range(0, count, stride):
        layers = slice(first, first + stride)
        for transfer in transfers:
            transfer.by_torch(rotation, layers)
        sequence.copy_stream.mark_queued(range(count)[layers])
