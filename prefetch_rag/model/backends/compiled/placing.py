"""This module decodes, corrects and rotates stored KV in one pass."""

import torch
from torch import Tensor

from prefetch_rag.model.backends.compiled.binding import Kernels, Placing
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.model.positions import Rotation

TRANSFORM_CODECS = ("transform", "smallest")
# The kernel keeps a head's basis on its thread's stack.
MAX_TRANSFORM_WIDTH = 256


def suits_kernel(run: StoredRows, target: Tensor) -> bool:
    """Say whether a run's tensors have the codec, dtypes and shapes that the kernel expects.

    C takes every size on trust, so a file's word for them is not enough.
    """
    layers, _, heads, count, width = target.shape
    if run.codec == "int8":
        ranges = torch.bfloat16, 1, width
        kinds = {"codes": (torch.uint8, count, width), "low": ranges, "step": ranges}
    elif run.codec in TRANSFORM_CODECS and width <= MAX_TRANSFORM_WIDTH:
        kinds = {"codes": (torch.int8, width, count), "basis": (torch.bfloat16, width, width)}
    else:
        return False

    def fits(tensor: Tensor, dtype: torch.dtype, *shape: int) -> bool:
        return (tensor.dtype, tensor.shape) == (dtype, (layers, 2, heads, *shape))

    tensors, terms = _tensors(run), run.features.shape[1]
    return (
        all(fits(tensors.pop(name), *kind) for name, kind in kinds.items())
        and all(fits(each, torch.float32, width) for each in tensors.values())
        and (run.shifts is None or fits(run.shifts, torch.float32, terms, width))
    )


def _token_axis(run: StoredRows) -> int:
    return 3 if run.codec == "int8" else 4


def _tensors(run: StoredRows) -> dict[str, Tensor]:
    """Return a run's tensors under the names of the kernel's fields, cut to its own rows."""
    tensors = {name: it for name, it in run.stored.items() if name not in ("ids", "ends")}
    return tensors | {"codes": tensors["codes"][(slice(None),) * _token_axis(run) + (run.rows,)]}


def by_kernel(run: StoredRows, target: Tensor, rotation: Rotation, kernels: Kernels) -> None:
    cos, sin = run.tables(rotation)
    layers, _, heads, count, width = target.shape
    placing = Placing(
        **_tensors(run),
        shifts=run.shifts,
        features=run.features,
        cos=cos,
        sin=sin,
        kv=target,
        table_stride=cos.stride(0),
        layers=layers,
        heads=heads,
        width=width,
        pairs=cos.shape[-1],
        terms=0 if run.shifts is None else run.features.shape[1],
        stored=run.stored["codes"].shape[_token_axis(run)],
        capacity=target.stride(2) // width,
        count=count,
        is_fp16=target.dtype == torch.float16,
    )
    kernels.run(placing)
