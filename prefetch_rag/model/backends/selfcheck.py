"""A model earns each fast path by agreeing with plain transformers on a short text."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.model.backends.base import Backend, Capabilities
from prefetch_rag.model.placement import devices_of
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.positions import (
    UNLIMITED,
    context_window,
    fixed_rope_length,
    frequency_tables,
)
from prefetch_rag.model.sequence import TunedSequence

LENGTH = 24
FAR_POSITION = 200
# Where linears round their inputs to bytes, the least difference makes two passes round otherwise.
# That moves single rows of SmolLM3-3B's logits by up to 0.17.
BYTE_TOLERANCE = 0.35


def check(plain: Any, tuned: Backend, sample: list[int]) -> Capabilities:
    config = tuned.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    if unknown := sorted(kinds - {"full_attention", "sliding_attention"}):
        return Capabilities(plain_reason=f"it has {' and '.join(unknown)} layers")

    if len(devices_of(plain)) > 1:  # transformers' cache keeps each layer's KV on its device
        return Capabilities(plain_reason="its layers lie on several devices")

    tokens = sample[: min(LENGTH, context_window(config), fixed_rope_length(config))]
    expected = plain(input_ids=torch.tensor([tokens], device=tuned.device)).logits[0].float()
    sequence = TunedSequence(tuned)
    # These are the three kinds of step: a prefill, a single token, and rows that were computed
    # before.
    last = len(tokens) - 1
    for positions in (list(range(last)), [last], [1, last // 2, last]):
        logits = sequence.step([tokens[at] for at in positions], positions, len(positions))
        if not agree(logits, expected[positions], tuned.model):
            return Capabilities(plain_reason="its scores differ from plain transformers'")

    length = min(context_window(config), fixed_rope_length(config))
    window = getattr(config, "sliding_window", None)
    if window and sequence.windows == {None} and kinds != {"full_attention"}:
        length = min(length, window)  # this model puts its window only in a mask that we never see
    return _find_rotation(tuned, tokens[:4], Capabilities(tuned_length=length))


@dataclass
class Resuming:
    is_right: bool


def check_resuming(plain: Any, sample: list[int]) -> Resuming:
    """Check that several tokens behind a copied cache get the scores that they get in one pass."""
    if fixed_rope_length(plain.config) != UNLIMITED:
        return Resuming(False)
    whole, first, second = (
        PlainSequence(plain, plain.config._attn_implementation, "") for _ in range(3)
    )
    tokens = sample[: min(LENGTH, context_window(plain.config))]
    positions, half = list(range(len(tokens))), len(tokens) // 2
    try:
        expected = whole.step(tokens, positions, len(tokens) - half)
        first.step(tokens[:half], positions[:half], 1)
        second.resume(state := first.state())
        actual = second.step(tokens[half:], positions[half:], len(tokens) - half)
    except Exception:  # it then reads every prompt from its start
        return Resuming(False)
    return Resuming(state.cache is not None and agree(actual, expected, plain))


def _find_rotation(tuned: Backend, tokens: list[int], capabilities: Capabilities) -> Capabilities:
    """Read the same tokens at two places, and find the turn that takes one's keys to the other."""
    shift = min(FAR_POSITION, capabilities.tuned_length - len(tokens))
    near, far = _kv_at(tuned, tokens, 0), _kv_at(tuned, tokens, shift)
    tables = frequency_tables(tuned.model)
    if not tables or not agree(far[:, 1], near[:, 1], tuned.model):
        capabilities.fixed_reason = "it does not use rotary positions"
        return capabilities

    choices: list[int | None] = [None, *range(len(tables))]
    for capabilities.interleaved in (False, True):
        errors = []
        for choice in choices:
            capabilities.table_of_layer = [choice] * len(near)
            rotation, turned = capabilities.rotation(tuned.model), near[:, 0].clone()
            rotation.rotate_(turned, *rotation.tables(torch.full((len(tokens),), shift)))
            errors.append(
                torch.stack([error_of(*pair) for pair in zip(turned, far[:, 0], strict=True)])
            )
        best = torch.stack(errors).min(dim=0)
        if best.values.max() < _tolerance(tuned.model):
            capabilities.table_of_layer = [choices[index] for index in best.indices.tolist()]
            return capabilities
    capabilities.fixed_reason = "its keys turn in a way that is not known"
    return capabilities


def _kv_at(tuned: Backend, tokens: list[int], start: int) -> Tensor:
    """Return the KV of tokens that the model is told stand at `start`, with nothing before."""
    sequence = TunedSequence(tuned)
    sequence.step(tokens, list(range(len(tokens))), keep=0, shift=start)
    return sequence.read(0, len(tokens)).float()


def error_of(actual: Tensor, expected: Tensor) -> Tensor:
    error: Tensor = (actual - expected).norm() / expected.norm()
    return error


def _tolerance(model: Any) -> float:
    """Return the relative error that the self-check allows this model.

    It is higher with a quantiser, which may round a row by what the rows beside it hold.
    """
    if getattr(model, "rounds_inputs_to_bytes", False):
        return BYTE_TOLERANCE
    is_precise = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    return 1e-3 if is_precise else 0.1


def agree(actual: Tensor, expected: Tensor, model: Any) -> bool:
    return bool(error_of(actual, expected) < _tolerance(model))
