"""This kernel decodes a transform-coded chunk, corrects it, rotates it and writes it."""

import triton
import triton.language as tl
from torch import Tensor

from prefetch_rag.model.backends.gpu.rowwise import OPTIONS
from prefetch_rag.model.kv_transfer import StoredRows

TOKENS, COMPONENTS = 64, 16


@triton.jit(do_not_specialize=["stored", "first", "count", "at"])
def _place(
    codes, steps, means, basis, features, shifts, frequencies, table, form,
    stored, first, count, at,
    G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, PAIRS: tl.constexpr, TERMS: tl.constexpr,
    TOKENS: tl.constexpr, COMPONENTS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Place stored KV. A program takes some tokens of a plane: a head's keys or values in a layer.

    `codes` is `[planes, components, stored]`. The channels are held as two halves that RoPE
    pairs with each other, each followed by its share of the channels that are not rotated.
    `form` is any page, and gives the pages' dtype.
    """
    plane = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    pair = tl.arange(0, HALF)[None, :]
    is_token, is_pair = token < count, pair < D // 2
    left, right = pair, pair + D // 2
    if 2 * PAIRS < D:
        left = tl.where(pair < PAIRS, pair, pair + PAIRS)
        right = tl.where(pair < PAIRS, pair + PAIRS, pair + D // 2)

    a, b = tl.zeros([TOKENS, HALF], tl.float32), tl.zeros([TOKENS, HALF], tl.float32)
    # The means stay out of the products, which round: a mean can be far larger than the spread.
    mean_a, mean_b = (
        tl.zeros([COMPONENTS, HALF], tl.float32),
        tl.zeros([COMPONENTS, HALF], tl.float32),
    )
    for start in range(0, D, COMPONENTS):
        own = plane * D + tl.arange(0, COMPONENTS) + start
        coded = tl.load(codes + own[None, :] * stored + first + token, is_token, 0).to(tl.float32)
        coded *= tl.load(steps + own)[None, :]
        to_a = tl.load(basis + own[:, None] * D + left, is_pair, 0.0).to(tl.float32)
        to_b = tl.load(basis + own[:, None] * D + right, is_pair, 0.0).to(tl.float32)
        a, b = tl.dot(coded, to_a, a), tl.dot(coded, to_b, b)
        mean = tl.load(means + own)[:, None]
        mean_a, mean_b = mean_a + mean * to_a, mean_b + mean * to_b
    a, b = a + tl.sum(mean_a, 0)[None, :], b + tl.sum(mean_b, 0)[None, :]

    for term in tl.static_range(TERMS):
        feature = tl.load(features + token * TERMS + term, is_token, 0.0)
        a += feature * tl.load(shifts + (plane * TERMS + term) * D + left, is_pair, 0.0)
        b += feature * tl.load(shifts + (plane * TERMS + term) * D + right, is_pair, 0.0)
    if plane // G % 2 == 0:
        frequency = tl.load(frequencies + plane // (2 * G) * PAIRS + pair, pair < PAIRS, 0.0)
        angle = (token + at).to(tl.float32) * frequency
        cos, sin = tl.cos(angle), tl.sin(angle)
        a, b = a * cos - b * sin, b * cos + a * sin
    page = tl.load(table + (token + at) // PAGE, is_token, 0).to(form.dtype)
    to = page + (plane * PAGE + (token + at) % PAGE) * D
    tl.store(to + left, a, is_token & is_pair)
    tl.store(to + right, b, is_token & is_pair)


def place(run: StoredRows, table: Tensor, form: Tensor, frequencies: Tensor) -> None:
    """Place a run whose tensors are on the device, and have been checked against the pages."""
    layers, _, heads, page_tokens, width = form.shape
    stored = [run.stored[name].contiguous() for name in ("codes", "steps", "means", "basis")]
    shifts = None if run.shifts is None else run.shifts.contiguous()
    _place[(triton.cdiv(run.length, TOKENS), layers * 2 * heads)](
        *stored, run.features.contiguous(), shifts, frequencies, table, form,
        stored[0].shape[-1], run.rows.start, run.length, run.at, heads, width, page_tokens,
        frequencies.shape[1], 0 if shifts is None else run.features.shape[1],
        TOKENS, COMPONENTS, max(16, triton.next_power_of_2(width // 2)), num_warps=8, **OPTIONS,
    )  # fmt: skip
