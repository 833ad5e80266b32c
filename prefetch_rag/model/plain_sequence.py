"""The plain path is the fallback, which runs on transformers' own attention and cache."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.cache_values import fill, values_of
from prefetch_rag.model.placement import device_of
from prefetch_rag.model.positions import longrope_switch, reset_dynamic_rope
from prefetch_rag.scheduling.events import Steps


class State(NamedTuple):
    """A state is a copy of transformers' cache, with any recurrent and convolution states."""

    ids: tuple[int, ...]
    cache: Any
    size: int


class PlainSequence:
    """This serves what a `TunedSequence` cannot. It only appends, and shows no inner signals."""

    note = None
    step_rows: int | None = None
    """If this is set, a long text is read in parts of so many rows."""

    def __init__(
        self, model: Any, implementation: str, reason: str, can_resume: bool = False
    ) -> None:
        self.fallback_reason = reason
        self.can_resume = can_resume
        self._model = model
        self._device = device_of(model)
        self._implementation = implementation
        arguments = inspect.signature(model.forward).parameters
        self._can_skip_logits = "logits_to_keep" in arguments
        self._cache_name = "past_key_values" if "past_key_values" in arguments else "cache"
        self._switch = longrope_switch(model.config)
        self._ids: list[int] = []
        self._cache: Any = None

    def compute(self, ids: list[int], positions: Iterable[int], keep: int) -> Steps[list[Tensor]]:
        """Compute these positions, in steps that no other call shares."""
        positions = list(positions)
        while self.step_rows and len(positions) >= self.step_rows + keep:
            yield None
            part, positions = positions[: self.step_rows], positions[self.step_rows :]
            self.step([ids[at] for at in part], part, 1)
        yield None
        return list(self.step([ids[at] for at in positions], positions, keep))

    def state(self) -> State:
        copied: dict[int, Any] = {}
        cache = copy.deepcopy(self._cache, copied)
        size = sum(each.nbytes for each in copied.values() if isinstance(each, Tensor))
        return State(tuple(self._ids), cache, size)

    def resume(self, state: State) -> None:
        self._ids, self._cache = list(state.ids), copy.deepcopy(state.cache)

    @property
    def ids(self) -> list[int]:
        return list(self._ids)

    def read(self) -> dict[str, Tensor]:
        """Return the whole state as tensors that can be saved."""
        return values_of(self._cache)

    def write(self, ids: list[int], values: dict[str, Tensor]) -> bool:
        """Go on behind `ids` from what `read` gave, and say whether that fits the model."""
        before, self._ids, self._cache = (self._ids, self._cache), [], None
        self.step(ids[:2], [0, 1], 1)  # the model alone knows how to lay out its cache
        fits = fill(self._cache, values)
        self._ids, self._cache = (list(ids), self._cache) if fits else before
        return fits

    def step(self, tokens: list[int], positions: list[int], keep: int) -> Tensor:
        start = positions[0]
        rescaled = start <= self._switch <= positions[-1]  # LongRoPE now turns every key anew
        if start != len(self._ids) or rescaled:
            self._cache = None
        self._ids[start:] = tokens
        new = self._ids if self._cache is None else tokens

        config = self._model.config
        previous, config._attn_implementation = config._attn_implementation, self._implementation
        try:
            output = self._model(
                input_ids=torch.tensor([new], device=self._device),
                use_cache=True,
                **{self._cache_name: self._cache},
                **({"logits_to_keep": keep} if self._can_skip_logits else {}),
            )
        finally:
            config._attn_implementation = previous
            reset_dynamic_rope(self._model)
        self._cache = getattr(output, self._cache_name, None)
        logits: Tensor = output.logits[0, -keep:].float()
        return logits
