"""Stored int8 KV, decoded, corrected and rotated in one pass."""

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.binding import Kernels, Placing
from prefetch_rag.model.kv_transfer import KVTransfer


def suits_kernel(transfer: KVTransfer) -> bool:
    """C takes every size on trust, so a file's word for them is not enough."""
    layers, _, heads, count, width = transfer.target.shape

    def fits(tensor: Tensor | None, dtype: torch.dtype, rows: int) -> bool:
        shape = (layers, 2, heads, rows, width)
        return tensor is not None and (tensor.dtype, tensor.shape) == (dtype, shape)

    return (
        transfer.codec == "int8"
        and fits(transfer.stored["codes"][..., transfer.rows, :], torch.uint8, count)
        and all(fits(transfer.stored[name], torch.bfloat16, 1) for name in ("low", "step"))
        and (
            transfer.shifts is None
            or fits(transfer.shifts, torch.float32, transfer.features.shape[1])
        )
    )


def by_kernel(transfer: KVTransfer, kernels: Kernels) -> None:
    layers, _, heads, count, width = transfer.target.shape
    placing = Placing(
        codes=transfer.stored["codes"][..., transfer.rows, :],
        low=transfer.stored["low"],
        step=transfer.stored["step"],
        shifts=transfer.shifts,
        features=transfer.features,
        cos=transfer.cos,
        sin=transfer.sin,
        kv=transfer.target,
        table_stride=transfer.cos.stride(0),
        layers=layers,
        heads=heads,
        width=width,
        pairs=transfer.cos.shape[-1],
        terms=0 if transfer.shifts is None else transfer.features.shape[1],
        stored=transfer.stored["codes"].shape[3],
        capacity=transfer.target.stride(2) // width,
        count=count,
    )
    kernels.run(placing)
