"""These kernels treat each row by itself: they normalise it, activate it, or sum its logits up."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefetch_rag.model.scores import RUNNERS_UP, SUMMARY_WIDTH

# A program works on about this many values, which may be several short rows.
TILE = 4096
VOCABULARY_TILE = 8192
# Later versions of Triton do not fuse a product with a sum unless they are asked to.
OPTIONS = {"enable_fp_fusion": True}


class Norm(NamedTuple):
    """This is an RMS norm, or with a bias a layer norm. Its tensors are fp32."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@triton.jit
def normalised(x, weight, bias, epsilon, column, N: tl.constexpr):
    """Normalise the rows of `x`, whose columns from N on are 0."""
    if bias is not None:
        x = tl.where(column < N, x - tl.sum(x, 1)[:, None] / N, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / N + epsilon)[:, None] * tl.load(
        weight + column, column < N, 0.0
    )
    if bias is not None:
        x += tl.load(bias + column, column < N, 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def _add_and_normalise(
    branch, residual, total, out, weight, bias, epsilon, branch_weight, branch_epsilon, scale, rows,
    N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * N + column, (row < rows) & (column < N)
    x = tl.load(branch + at, inside, 0.0).to(tl.float32)
    if branch_weight is not None:
        x = normalised(x, branch_weight, None, branch_epsilon, column, N)
    x = x * scale + tl.load(residual + at, inside, 0.0)
    tl.store(total + at, x, inside)
    tl.store(out + at, normalised(x, weight, bias, epsilon, column, N), inside)


def add_and_normalise(
    residual: Tensor, branch: Tensor, branch_norm: Norm | None, scale: float, norm: Norm
) -> tuple[Tensor, Tensor]:
    """Add a branch to the fp32 residual stream. Return the sum, and the sum through a norm."""
    rows, size = residual.shape
    columns = triton.next_power_of_2(size)
    tile_rows = max(1, TILE // columns)
    total, out = torch.empty_like(residual), branch.new_empty(rows, size)
    weight, _, epsilon = branch_norm or (None, None, 0.0)
    _add_and_normalise[(triton.cdiv(rows, tile_rows),)](
        branch.contiguous(), residual, total, out, *norm, weight, epsilon, scale, rows,
        size, tile_rows, columns, num_warps=8, **OPTIONS,
    )  # fmt: skip
    return total, out


@triton.jit(do_not_specialize=["rows"])
def _activate(
    gate, up, out, gate_stride, up_stride, rows,
    N: tl.constexpr, IS_GELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < N)
    x = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    inner = x
    if IS_GELU:  # This is GELU's tanh form, written with a sigmoid.
        inner = (x + x * x * x * 0.044715) * 1.5957691216057308
    x /= 1.0 + tl.exp(tl.minimum(-inner, 80.0))
    if up is not None:
        x *= tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * N + column, x, inside)


def activate(gate: Tensor, up: Tensor | None, is_gelu: bool) -> Tensor:
    """Return `silu(gate)` or `gelu(gate)`, times `up` if there is one."""
    rows, size = gate.shape
    columns = min(TILE // 2, triton.next_power_of_2(size))
    tile_rows, out = TILE // 2 // columns, gate.new_empty(rows, size)
    _activate[(triton.cdiv(rows, tile_rows), triton.cdiv(size, columns))](
        gate, up, out, gate.stride(0), 0 if up is None else up.stride(0), rows,
        size, is_gelu, tile_rows, columns, **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit
def _summarise(logits, scored, out, N: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr):
    slot, offset = tl.program_id(0), tl.arange(0, COLUMNS)
    if tl.load(scored + slot) >= 0:
        own = logits + slot * N + offset
        highest, best = tl.full([COLUMNS], -1e30, tl.float32), tl.zeros([COLUMNS], tl.int32)
        for start in range(0, N, COLUMNS):
            x = tl.load(own + start, offset + start < N, -float("inf")).to(tl.float32)
            best = tl.where(x > highest, offset + start, best)
            highest = tl.where(x > highest, x, highest)
        peak = tl.max(highest, 0)
        total, moment = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
        for start in range(0, N, COLUMNS):
            x = tl.load(own + start, offset + start < N, -float("inf")).to(tl.float32)
            below = tl.maximum(x - peak, -80.0)
            total += tl.exp(below)
            moment += tl.exp(below) * below
        whole, summary = tl.sum(total, 0), out + slot * (2 + 2 * K)
        tl.store(summary, float("nan"))
        tl.store(summary + 1, tl.log(whole) - tl.sum(moment, 0) / whole)
        # Each column has kept only its best token. A runner-up that is lost so costs only a draft.
        for rank in range(K):
            score = tl.max(highest, 0)
            token = tl.min(tl.where(highest == score, best, N), 0)  # the first wins, as in torch
            tl.store(summary + 2 + rank, token.to(tl.float32))
            tl.store(summary + 2 + K + rank, tl.exp(tl.maximum(score - peak, -80.0)) / whole)
            highest = tl.where(best == token, -1e30, highest)


def summarise(logits: Tensor, scored: Tensor, out: Tensor) -> None:
    """Write each scored row's summary to a row of `out`, in the order that `scores` names."""
    assert (out.dtype, out.shape[1]) == (torch.float32, SUMMARY_WIDTH) and logits.is_contiguous()
    rows, size = logits.shape
    columns = min(VOCABULARY_TILE, triton.next_power_of_2(size))
    _summarise[(rows,)](logits, scored, out, size, columns, RUNNERS_UP, num_warps=16, **OPTIONS)
