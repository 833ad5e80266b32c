"""Writing stored KV into a sequence: decoded, corrected for its place, and turned to it."""

import torch

from prefetch_rag.model.kv_transfer import KVTransfer, transfer_by_layer
from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, offset_features
from prefetch_rag.reuse.planning import PrefillPlan
from prefetch_rag.store.codecs import CODECS


def assemble(
    sequence: TunedSequence, plan: PrefillPlan, rotation: Rotation, quick_fit: QuickFit
) -> None:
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
                quick_fit.shifts(order, plan.question_first),
                *rotation.tables(torch.arange(at, at + length)),
                chunk.entry.codec,
            )
            if not sequence.backend.place(transfer):
                transfers.append(transfer)
        if transfers:
            transfer_by_layer(transfers, rotation, sequence.copy_stream)
