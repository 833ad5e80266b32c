"""These kernels let rows at explicit positions attend over the pages of several requests.

A page is `[layers, key or value, KV heads, PAGE, width]`. Each row carries the address of its
request's table of pages, so a graph serves pages that were allocated after it was recorded.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefetch_rag.model.backends.gpu.batches import Inputs, max_blocks
from prefetch_rag.model.backends.gpu.devices import Device, is_interpreted
from prefetch_rag.model.backends.gpu.rowwise import OPTIONS, TILE, Norm

MAX_SPLITS = 32
# A device with less shared memory than this loads one tile of keys ahead, and others two.
ROOMY_BYTES = 160 * 1024
# The interpreter cannot multiply bf16.
WIDENS = tl.constexpr(is_interpreted())


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def columns(self) -> int:
        return int(triton.next_power_of_2(self.width))

    def lanes(self, rows: int) -> int:
        """Return how many queries a block stacks, in a step of this many rows."""
        wanted = 16 if rows <= 4 else 32 if rows <= 64 else 128 if self.width <= 128 else 64
        return max(wanted, int(triton.next_power_of_2(self.group)))

    def block_rows(self, rows: int) -> int:
        return self.lanes(rows) // self.group


@triton.jit
def _turned(
    own, is_real, weight, epsilon, cos, sin, row,
    D: tl.constexpr, PAIRS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Load heads, normalise them if there is a weight, and rotate 2 * PAIRS of their channels."""
    channel = tl.arange(0, COLUMNS)[None, :]
    is_first, is_paired = channel < PAIRS, channel < 2 * PAIRS
    partner = tl.where(is_first, channel + PAIRS, channel - PAIRS)
    x = tl.load(own + channel, is_real & (channel < D), 0.0).to(tl.float32)
    other = tl.load(own + partner, is_real & is_paired, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / D + epsilon)[:, None]
        x *= scale * tl.load(weight + channel, channel < D, 0.0)
        other *= scale * tl.load(weight + partner, is_paired, 0.0)
    if cos is not None:
        at = row * PAIRS + tl.where(is_first, channel, partner)
        x *= tl.load(cos + at, is_real & is_paired, 1.0)
        x += tl.where(is_first, -other, other) * tl.load(sin + at, is_real & is_paired, 0.0)
    return x


@triton.jit(do_not_specialize=["layer", "rows"])
def _rotate_and_write(
    query, key, value, query_stride, key_stride, value_stride, out, watched,
    homes, tables, slots, query_norm, key_norm, epsilon, cos, sin, layer, rows,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rotate the queries and keys, and write the keys and values to their pages.

    The first programs take the query heads of all rows, and the others the KV heads.
    """
    program, first_for_kv = tl.program_id(0), (rows * H + (LANES - 1)) // LANES
    channel = tl.arange(0, COLUMNS)[None, :]
    if program < first_for_kv:
        lane = program * LANES + tl.arange(0, LANES)[:, None]
        row, head = lane // H, lane % H
        own = query + row * query_stride + head * D
        x = _turned(own, row < rows, query_norm, epsilon, cos, sin, row, D, PAIRS, COLUMNS)
        tl.store(out + lane * D + channel, x, (row < rows) & (channel < D))
        slot = tl.load(slots + row, row < rows, -1)
        tl.store(watched + (slot * H + head) * D + channel, x, (slot >= 0) & (channel < D))
    else:
        lane = (program - first_for_kv) * LANES + tl.arange(0, LANES)[:, None]
        row, head = lane // G, lane % G
        table = tl.load(tables + row, row < rows, 0)
        is_real = table != 0
        home = tl.load(homes + row, is_real, 0)
        page = tl.load(table.to(tables.dtype) + home // PAGE, is_real, 0).to(out.dtype)
        to = page + ((layer * 2 * G + head) * PAGE + home % PAGE) * D + channel
        own = key + row * key_stride + head * D
        x = _turned(own, is_real, key_norm, epsilon, cos, sin, row, D, PAIRS, COLUMNS)
        inside = is_real & (channel < D)
        tl.store(to, x, inside)
        values = tl.load(value + row * value_stride + head * D + channel, inside, 0.0)
        tl.store(to + G * PAGE * D, values, inside)


def rotate_and_write(
    projected: list[Tensor],
    inputs: Inputs[Tensor],
    layer: int,
    heads: Heads,
    norms: tuple[Norm, Norm] | None,
    turns: tuple[Tensor, Tensor] | None,
    device: Device,
    watched: Tensor,
) -> Tensor:
    """Write the rows' keys and values to their pages, and return their rotated queries.

    The scored rows' queries also go to `watched`.
    """
    rows, lanes = len(projected[0]), max(1, TILE // 2 // heads.columns)
    out = projected[0].new_empty(rows, heads.queries, heads.width)
    weights = (norms[0].weight, norms[1].weight, norms[0].epsilon) if norms else (None, None, 0.0)
    programs = triton.cdiv(rows * heads.queries, lanes) + triton.cdiv(rows * heads.keys, lanes)
    _rotate_and_write[(programs,)](
        *projected, *(each.stride(0) for each in projected), out, watched,
        inputs.homes, inputs.tables, inputs.slots, *weights, *(turns or (None, None)),
        layer, rows, *heads, turns[0].shape[1] if turns else 0, device.page_tokens,
        lanes, heads.columns, **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit
def _product(left, right, onto):
    if WIDENS:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, onto)


@triton.jit(do_not_specialize=["layer", "window"])
def _attend(
    queries, out, totals, positions, homes, tables, starts, counts, scale, layer, window,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compute attention. A program takes a block of rows, a KV head, and a split of their keys.

    A row sees the positions before its own, and itself at its home. The query heads that share the
    KV head are stacked as lanes. With `totals`, there are several splits, and `out` gets each one's
    part.
    """
    block, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, count = tl.load(starts + block).to(tl.int32), tl.load(counts + block).to(tl.int32)
    if count > 0:
        lane, channel = tl.arange(0, LANES), tl.arange(0, COLUMNS)[None, :]
        is_row = lane // (H // G) < count
        row = start + tl.where(is_row, lane // (H // G), 0)
        own = row * H + kv_head * (H // G) + lane % (H // G)
        query = tl.load(queries + own[:, None] * D + channel, channel < D, 0.0)
        position, home = tl.load(positions + row).to(tl.int32), tl.load(homes + row).to(tl.int32)
        table = tl.load(tables + start).to(tables.dtype)
        plane = (layer * 2 * G + kv_head) * (PAGE * D)

        # Nothing outside this span is read, since it may never have been written.
        first, last = tl.maximum(tl.min(position, 0) - window + 1, 0), tl.max(home, 0)
        lowest, end = first // KEYS, last // KEYS + 1
        share = (end - lowest + tl.num_programs(2) - 1) // tl.num_programs(2)
        best, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([LANES, COLUMNS], tl.float32)
        at = tl.arange(0, KEYS)[:, None] * D + channel
        for tile in range(lowest + split * share, tl.minimum(end, lowest + (split + 1) * share)):
            page = tl.multiple_of(tl.load(table + tile * KEYS // PAGE).to(queries.dtype), 16)
            keys = page + plane + tile * KEYS % PAGE * D + at
            key = tl.arange(0, KEYS) + tile * KEYS
            inside = ((key >= first) & (key <= last))[:, None] & (channel < D)
            nothing = tl.zeros([LANES, KEYS], tl.float32)
            scores = _product(query, tl.trans(tl.load(keys, inside, 0.0)), nothing) * scale
            distance = position[:, None] - key[None, :]
            is_seen = ((distance > 0) & (distance < window)) | (key[None, :] == home[:, None])
            scores = tl.where(is_seen, scores, -float("inf"))
            higher = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
            seen = tl.load(keys + G * PAGE * D, inside, 0.0)
            mixed = _product(weights.to(seen.dtype), seen, mixed * fade[:, None])
            best, total = higher, total * fade + tl.sum(weights, 1)
        total = tl.maximum(total, 1e-30)
        if totals is not None:
            own = own * tl.num_programs(2) + split
            tl.store(totals + own, best + tl.log2(total), is_row)
        to = out + own[:, None] * D + channel
        tl.store(to, mixed / total[:, None], is_row[:, None] & (channel < D))


@triton.jit(do_not_specialize=["rows"])
def _merge_splits(
    parts, totals, tables, out, rows,
    H: tl.constexpr, D: tl.constexpr, SPLITS: tl.constexpr,
    LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    own, channel = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.arange(0, COLUMNS)
    is_real = (tl.load(tables + own // H, own // H < rows, 0) != 0)[:, None]
    at = own[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    logs = tl.load(totals + at, is_real, 0.0)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    inside = is_real[:, :, None] & (channel < D)[None, None, :]
    each = tl.load(parts + at[:, :, None] * D + channel[None, None, :], inside, 0.0)
    mixed = tl.sum(each * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + own[:, None] * D + channel[None, :], mixed, is_real & (channel < D)[None, :])


def attend(
    queries: Tensor,
    inputs: Inputs[Tensor],
    layer: int,
    heads: Heads,
    scaling: float,
    window: int | None,
    device: Device,
    out: Tensor,
) -> None:
    """Write each row's attention to `out`. Rows that only pad the step are left as they are."""
    rows, columns = len(queries), heads.columns
    block_rows, lanes = heads.block_rows(rows), heads.lanes(rows)
    # Few rows would leave most processors idle, so their keys are split among them.
    idle = 2 * device.processors // (heads.keys * triton.cdiv(rows, block_rows))
    splits = min(MAX_SPLITS, 1 << max(0, idle.bit_length() - 1))
    parts, totals = out, None
    if splits > 1:
        totals = queries.new_empty(rows, heads.queries, splits, dtype=torch.float32)
        parts = totals.new_empty(*totals.shape, heads.width)
    _attend[(max_blocks(rows, block_rows), heads.keys, splits)](
        queries, parts, totals,
        inputs.positions, inputs.homes, inputs.tables, inputs.starts, inputs.counts,
        scaling * 1.4426950408889634, layer, window or 2**30,
        *heads, device.page_tokens, lanes, 64 if columns <= 128 else 32, columns,
        num_warps=8 if lanes * columns >= 128 * 128 else 4,
        num_stages=3 if device.shared_bytes >= ROOMY_BYTES else 2, **OPTIONS,
    )  # fmt: skip
    if splits > 1:
        merged = max(1, TILE // (splits * columns))
        _merge_splits[(triton.cdiv(rows * heads.queries, merged),)](
            parts, totals, inputs.tables, out, rows,
            heads.queries, heads.width, splits, merged, columns, **OPTIONS,
        )  # fmt: skip
