"""Stored KV, decoded, corrected and rotated in one pass."""

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.binding import Kernels, Placing
from prefetch_rag.model.kv_transfer import KVTransfer

TRANSFORM_CODECS = ("transform", "smallest")
# The kernel keeps a head's basis on its thread's stack.
MAX_TRANSFORM_WIDTH = 256


def suits_kernel(transfer: KVTransfer) -> bool:
    """C takes every size on trust, so a file's word for them is not enough."""
    layers, _, heads, count, width = transfer.target.shape
    if transfer.codec == "int8":
        ranges = torch.bfloat16, 1, width
        kinds = {"codes": (torch.uint8, count, width), "low": ranges, "step": ranges}
    elif transfer.codec in TRANSFORM_CODECS and width <= MAX_TRANSFORM_WIDTH:
        kinds = {"codes": (torch.int8, width, count), "basis": (torch.bfloat16, width, width)}
    else:
        return False

    def fits(tensor: Tensor, dtype: torch.dtype, *shape: int) -> bool:
        return (tensor.dtype, tensor.shape) == (dtype, (layers, 2, heads, *shape))

    tensors, terms = _tensors(transfer), transfer.features.shape[1]
    return (
        all(fits(tensors.pop(name), *kind) for name, kind in kinds.items())
        and all(fits(each, torch.float32, width) for each in tensors.values())
        and (transfer.shifts is None or fits(transfer.shifts, torch.float32, terms, width))
    )


def _token_axis(transfer: KVTransfer) -> int:
    return 3 if transfer.codec == "int8" else 4


def _tensors(transfer: KVTransfer) -> dict[str, Tensor]:
    """Under the names of the kernel's fields, with the codes of the rows that are meant."""
    tensors = {name: it for name, it in transfer.stored.items() if name not in ("ids", "ends")}
    return tensors | {
        "codes": tensors["codes"][(slice(None),) * _token_axis(transfer) + (transfer.rows,)]
    }


def by_kernel(transfer: KVTransfer, kernels: Kernels) -> None:
    layers, _, heads, count, width = transfer.target.shape
    placing = Placing(
        **_tensors(transfer),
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
        stored=transfer.stored["codes"].shape[_token_axis(transfer)],
        capacity=transfer.target.stride(2) // width,
        count=count,
    )
    kernels.run(placing)
