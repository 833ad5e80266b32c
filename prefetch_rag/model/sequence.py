"""One request's working KV, and the step that fills it."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.attention import KERNELS, Preempted, Step, attend, watched_places
from prefetch_rag.model.attention_weights import attention_weights
from prefetch_rag.model.backends.compiled.model import CompiledModel
from prefetch_rag.model.backends.graphs import Graphs, can_record
from prefetch_rag.model.batch import Batch, Part
from prefetch_rag.model.copy_stream import CopyStream
from prefetch_rag.model.hidden_states import inner_state
from prefetch_rag.model.positions import longrope_switch, reset_dynamic_rope
from prefetch_rag.scheduling.events import Steps

# Capacity grows in these units, so that the next request usually fits the same buffer.
CAPACITY_UNIT = 256


def kv_heads(config: Any) -> tuple[int, int]:
    """How many there are, and their width."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return heads, width


class TunedSequence:
    """KV in one preallocated tensor, `[layers, key or value, heads, position, width]`.

    Any rows may be computed, in any state of the rest: prefill, repair, replay and checking
    drafts are all `step`. A row overwrites its own position and sees the positions before it.
    """

    def __init__(self, model: Any, should_preempt: Callable[[], bool] | None = None) -> None:
        config = model.config.get_text_config()
        heads, width = kv_heads(config)
        self._model = model
        self._should_preempt = should_preempt
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._last: Step | None = None
        self._graphs: Graphs | None = None
        self.batch = Batch(step_together, model.device.type == "cpu")
        self.copy_stream = CopyStream(model.device)
        self.windows: set[int | None] = set()
        self.kv = torch.empty(
            config.num_hidden_layers, 2, heads, 0, width, dtype=model.dtype, device=model.device
        )

    def reserve(self, length: int) -> None:
        layers, _, heads, capacity, width = self.kv.shape
        if length > capacity:
            roomy = length + length // 4
            grown = self.kv.new_empty(layers, 2, heads, roomy + -roomy % CAPACITY_UNIT, width)
            self.copy_stream.wait_for_all()
            grown[..., :capacity, :] = self.kv
            self.kv = grown
            self._layers = [(keys[None], values[None]) for keys, values in grown]
            if can_record(self._model) and not self.note:
                grown[..., capacity:, :] = 0
                self._graphs = Graphs(partial(_through_modules, self._model), self._layers)

    @contextmanager
    def sharing(self, batch: Batch[Tensor]) -> Iterator[None]:
        own, self.batch = self.batch, batch
        batch.calls += 1
        try:
            yield
        finally:
            batch.calls -= 1
            self.batch = own

    def release(self) -> None:
        """Leave nothing that could reach the next request: a load under way, or a NaN."""
        self.copy_stream.wait_for_all()
        if self._graphs:
            self.kv.nan_to_num_()

    @property
    def note(self) -> str | None:
        return self._graphs.failure if self._graphs else None

    def step(
        self,
        tokens: list[int],
        positions: list[int],
        keep: int,
        copies: Tensor | None = None,
        shift: int = 0,
    ) -> Tensor:
        """Compute tokens at these positions. Returns the logits of the last `keep` rows.

        The model is told that each position is `shift` further on.
        """
        self.reserve(max(positions) + 1)
        if self._graphs and keep == len(tokens) and copies is None and not shift:
            self.copy_stream.wait_for_all()
            if replayed := self._graphs.replay(tokens, positions):
                logits, self._last = replayed
                return logits
        return _forward(self._model, tokens, [self._begin(positions, keep, copies)], shift)

    def _begin(self, positions: list[int], keep: int, copies: Tensor | None = None) -> Step:
        self.reserve(max(positions) + 1)
        step = Step(self._layers, positions, self._should_preempt, copies, watched=keep)
        step.copy_stream, self.windows, self._last = (
            self.copy_stream,
            step.windows,
            step if keep else None,
        )
        return step

    def attention_weights(self, position: int, head_weights: Tensor | None = None) -> Tensor:
        """How much a row that the last step scored attends to each position up to its own."""
        assert self._last
        return attention_weights(self._last, position, head_weights)

    def inner_state(self, position: int) -> Tensor:
        """Of a row that the last step scored."""
        assert self._last
        if not self._last.hidden:
            raise PrefetchRagError("this model's layers do not show their hidden states")
        return inner_state(self._last, position)

    def compute(self, ids: list[int], positions: Iterable[int], keep: int = 0) -> Steps[Tensor]:
        """Any number of the positions of `ids`, in steps that other calls may share."""
        if not (positions := list(positions)):
            return torch.empty(0)
        rows = Part(self, [ids[at] for at in positions], positions, keep)
        return (yield from self.batch.compute(rows))

    def compute_each(self, texts: list[list[int]], start: int) -> Steps[list[Tensor]]:
        """The KV of several texts, each as if it alone stood at `start`, from one step."""
        tokens = [token for text in texts for token in text]
        positions = [start + row for text in texts for row in range(len(text))]
        copies = self.kv.new_empty(*self.kv.shape[:3], len(tokens), self.kv.shape[4])
        while True:
            with suppress(Preempted):
                self.step(tokens, positions, 0, copies)
                return list(copies.split([len(text) for text in texts], dim=3))
            yield None


def step_together(parts: list[Part]) -> list[Tensor]:
    """One pass for the rows of several sequences. Returns each one's logits."""
    if len(parts) == 1:
        return [parts[0].sequence.step(*parts[0][1:])]
    steps = [part.sequence._begin(part.positions, part.keep) for part in parts]
    tokens = [token for part in parts for token in part.tokens]
    logits = _forward(parts[0].sequence._model, tokens, steps)
    return list(logits.split([part.keep for part in parts]))


def _forward(model: Any, tokens: list[int], steps: list[Step], shift: int = 0) -> Tensor:
    if isinstance(model, CompiledModel):
        return model.forward(tokens, steps, shift)
    return _through_modules(model, torch.tensor(tokens, device=model.device), steps, shift)


def _through_modules(model: Any, ids: Tensor, steps: list[Step], shift: int = 0) -> Tensor:
    positions = torch.cat([step.index for step in steps])[None] + shift
    inputs = {"input_ids": ids[None], "position_ids": positions, "use_cache": False, "steps": steps}
    if not (watched := watched_places(steps)):
        model.base_model(**inputs)
        return torch.empty(0)
    kept = len(watched) if len(steps) == 1 else torch.tensor(watched, device=ids.device)
    logits: Tensor = model(**inputs, logits_to_keep=kept).logits[0].float()
    if len(logits) == len(watched):
        return logits
    return logits[-kept:] if isinstance(kept, int) else logits[kept]  # it scores every row


class PlainSequence:
    """transformers' own attention and cache, for what the tuned path cannot serve. Append-only."""

    def __init__(self, model: Any, implementation: str, reason: str) -> None:
        self.reason = reason
        self._model = model
        self._implementation = implementation
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._switch = longrope_switch(model.config)
        self._ids: list[int] = []
        self._cache: Any = None

    def compute(self, ids: list[int], positions: Iterable[int], keep: int) -> Steps[Tensor]:
        """In one step, which it shares with no other call."""
        yield None
        positions = list(positions)
        return self._step([ids[at] for at in positions], positions, keep)

    def _step(self, tokens: list[int], positions: list[int], keep: int) -> Tensor:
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
                input_ids=torch.tensor([new], device=self._model.device),
                cache=self._cache,
                use_cache=True,
                **({"logits_to_keep": keep} if self._can_skip_logits else {}),
            )
        finally:
            config._attn_implementation = previous
            reset_dynamic_rope(self._model)
        self._cache = getattr(output, "cache", None)
        logits: Tensor = output.logits[0, -keep:].float()
        return logits


def use_tuned_attention(twin: Any, kernel: str) -> None:
    name = f"prefetch_rag_{kernel}"
    AttentionInterface.register(name, partial(attend, kernel=KERNELS[kernel]))
    twin.config._attn_implementation = name
