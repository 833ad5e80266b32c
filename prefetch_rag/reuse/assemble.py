"""This module turns a plan's placements into the `StoredRows` that a back end places."""

from functools import cache

from torch import Tensor

from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, offset_features
from prefetch_rag.reuse.planning import PrefillPlan
from prefetch_rag.store.codecs import CODECS


@cache
def _features(tokens: int) -> Tensor:
    return offset_features(range(tokens))


def stored_rows(plan: PrefillPlan, quick_fit: QuickFit) -> list[StoredRows]:
    runs = []
    for chunk, (at, row, length, order) in plan.placements:
        assert chunk.entry
        run = StoredRows(
            chunk.entry.content.tensors,
            CODECS[chunk.entry.codec].decode,
            slice(row, row + length),
            at,
            _features(1 << (row + length).bit_length())[row : row + length],
            quick_fit.shifts(order, plan.question_first),
            chunk.entry.codec,
        )
        runs.append(run)
    return runs
