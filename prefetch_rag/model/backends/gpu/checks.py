"""The GPU back end must pass these checks at each load. It also measures its rates once."""

import random
import timeit
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.backends.base import Rates
from prefetch_rag.model.backends.selfcheck import agree, error_of
from prefetch_rag.model.kv_transfer import StoredRows, place_by_torch
from prefetch_rag.model.scores import Scores, best_token, entropy
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.scheduling.events import Rows

if TYPE_CHECKING:
    from prefetch_rag.model.backends.gpu.backend import TritonBackend

SCORED = 8
# The placed tokens lie far enough on to test the angles, and across two pages.
PLACED_AT, PLACED_END = 2020, 2070
PLACED_TOKENS = PLACED_END - PLACED_AT
PLACING_TOLERANCE, ENTROPY_TOLERANCE = 0.02, 0.01
TIMED_ROWS = 1024


class CheckError(PrefetchRagError):
    """The kernels gave another result than transformers or torch."""


def check_steps(backend: "TritonBackend", sample: list[int]) -> None:
    """Compare a step of each bucket, and one that two requests share, with plain transformers."""
    buckets = backend.runner.buckets
    length = min(buckets[-1], backend.capabilities.tuned_length)
    ids = random.Random(0).choices(sample, k=length)
    inputs = {"input_ids": torch.tensor([ids], device=backend.device), "use_cache": False}
    expected = backend.model(**inputs, logits_to_keep=SCORED).logits[0].float()

    def rows_of(sequence: TunedSequence, positions: list[int]) -> Rows:
        return Rows(sequence, [ids[at] for at in positions], positions, min(SCORED, len(positions)))

    first, second = (TunedSequence(backend, length=length) for _ in range(2))
    for rows in sorted({min(rows, length) for rows in buckets}, reverse=True):
        # Nothing that an earlier step left may pass for the work of this one.
        blank = torch.full_like(first.read(length - rows, length), torch.nan)
        first.write(blank, length - rows)
        (actual,) = backend.step([rows_of(first, list(range(length - rows, length)))])
        _compare(actual, expected, backend, f"a step of {rows} rows")

    second.restore(first.share(length - 1), length - 1)
    repairs = [*range(1, length - SCORED, max(7, length // 40)), *range(length)[-SCORED:]]
    for actual in backend.step([rows_of(first, repairs), rows_of(second, [length - 1])]):
        _compare(actual, expected, backend, "a shared step")

    # The last token stands as a leaf beside a wrong draft.
    tokens, homes = [ids[-2], ids[0], ids[-1]], [length - 2, length - 1, length]
    (actual,) = backend.step([Rows(second, tokens, homes, 3, leaves=(length - 1,))])
    _compare([actual[0], actual[2]], expected, backend, "a step with a leaf")


def _compare(scores: Scores, expected: Tensor, backend: "TritonBackend", what: str) -> None:
    logits = torch.stack(rows := list(scores))
    if not agree(logits, expected[-len(rows) :], backend.model):
        raise CheckError(f"{what} does not give plain transformers' scores")
    for row, plain in zip(rows, logits, strict=True):
        is_best = plain[best_token(row)] == plain.max()
        if not (is_best and abs(entropy(row) - entropy(plain)) < ENTROPY_TOLERANCE):
            raise CheckError(f"{what} gives a wrong best token or entropy")


def check_placing(backend: "TritonBackend") -> None:
    """Compare the kernel that places a stored chunk with torch, on random codes."""
    ours, theirs = (backend.new_cache(PLACED_END) for _ in range(2))
    *planes, stored, width = ours.padded_shape(PLACED_TOKENS + 3)
    generator = torch.Generator(backend.device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=backend.device)
    tensors = {
        "codes": (20 * normal(*planes, width, stored)).clamp(-127, 127).to(torch.int8),
        "steps": normal(*planes, width) / 20,
        "means": normal(*planes, width),
        "basis": (normal(*planes, width, width) / width**0.5).bfloat16(),
    }
    features, shifts = normal(PLACED_TOKENS, 3), normal(*planes, 3, width)
    run = StoredRows(
        tensors, _decode, slice(2, stored - 1), PLACED_AT, features, shifts, "transform"
    )
    ours.write(ours.new_padded(PLACED_TOKENS).fill_(torch.nan), PLACED_AT)
    if backend.place_by_kernel(ours, run):
        place_by_torch([run], theirs, backend.rotation)
        placed = (each.read(PLACED_AT, PLACED_END).float() for each in (ours, theirs))
        if not error_of(*placed) < PLACING_TOLERANCE:
            raise CheckError("stored KV is not placed as torch places it")


def _decode(tensors: dict[str, Tensor], rows: slice) -> Tensor:
    values = tensors["codes"][..., rows].mT * tensors["steps"][..., None, :]
    return (values + tensors["means"][..., None, :]) @ tensors["basis"].float()


def time_steps(backend: "TritonBackend") -> Rates:
    rows = min(TIMED_ROWS, backend.capabilities.tuned_length)
    sequence = TunedSequence(backend, length=rows)

    def seconds(start: int) -> float:
        step = partial(sequence.step, [0] * (rows - start), list(range(start, rows)), 1)
        return min(timeit.repeat(step, number=1, repeat=5))

    whole_s, step_s = seconds(0), seconds(rows - 1)
    return Rates(step_s, max(0, whole_s - step_s) / rows)
