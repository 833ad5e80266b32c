"""One request's working KV, and the step that fills it."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.events import Steps
from prefetch_rag.model.attention import KERNELS, GiveWay, Step, attend
from prefetch_rag.model.compiled.model import CompiledModel
from prefetch_rag.model.gaze import gaze
from prefetch_rag.model.graphs import Graphs, can_record
from prefetch_rag.model.inner import inner_state
from prefetch_rag.model.loads import Loads
from prefetch_rag.model.positions import longrope_switch, reset_dynamic_rope

# A long read is cut into steps of this many rows, so that it can be cancelled in between.
MAX_STEP_ROWS = 512
# Capacity grows in these units, so that the next request usually fits the same buffer.
CAPACITY_UNIT = 256


class TunedSequence:
    """KV in one preallocated tensor, `[layers, key or value, heads, position, width]`.

    Any rows may be computed, in any state of the rest: prefill, repair, replay and checking
    drafts are all `step`. A row overwrites its own position and sees the positions before it.
    """

    def __init__(self, model: Any, is_outranked: Callable[[], bool] | None = None) -> None:
        config = model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self._model = model
        self._is_outranked = is_outranked
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._last: Step | None = None
        self._graphs: Graphs | None = None
        self.loads = Loads(model.device)
        self.windows: set[int | None] = set()
        self.kv = torch.empty(
            config.num_hidden_layers, 2, heads, 0, width, dtype=model.dtype, device=model.device
        )

    def reserve(self, length: int) -> None:
        layers, _, heads, capacity, width = self.kv.shape
        if length > capacity:
            roomy = length + length // 4
            grown = self.kv.new_empty(layers, 2, heads, roomy + -roomy % CAPACITY_UNIT, width)
            self.loads.wait_for_all()
            grown[..., :capacity, :] = self.kv
            self.kv = grown
            self._layers = [(keys[None], values[None]) for keys, values in grown]
            if can_record(self._model) and not self.note:
                grown[..., capacity:, :] = 0
                self._graphs = Graphs(partial(_through_modules, self._model), self._layers)

    def release(self) -> None:
        """Leave nothing that could reach the next request: a load under way, or a NaN."""
        self.loads.wait_for_all()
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
            self.loads.wait_for_all()
            if replayed := self._graphs.replay(tokens, positions):
                logits, self._last = replayed
                return logits
        step = Step(self._layers, positions, self._is_outranked, copies, watched=keep)
        if isinstance(self._model, CompiledModel):
            logits = self._model.forward(tokens, step, shift)
        else:
            step.loads, ids = self.loads, torch.tensor(tokens, device=self.kv.device)
            logits = _through_modules(self._model, ids, step, shift)
        self.windows = step.windows
        self._last = step if keep else None
        return logits

    def gaze(self, position: int) -> Tensor:
        """How much a row that the last step scored attends to each position up to its own."""
        assert self._last
        return gaze(self._last, position)

    def inner_state(self, position: int) -> Tensor:
        """Of a row that the last step scored."""
        assert self._last
        if not self._last.hidden:
            raise PrefetchRagError("this model's layers do not show their hidden states")
        return inner_state(self._last, position)

    def compute(self, ids: list[int], positions: Iterable[int], keep: int = 0) -> Steps[Tensor]:
        """`step` over any number of the positions of `ids`."""
        remaining, logits = list(positions), torch.empty(0)
        while remaining:
            # Even parts, so that the last is never a small step that reads all weights again.
            parts = -(-len(remaining) // MAX_STEP_ROWS)
            size = len(remaining) // parts
            part, rest = remaining[:size], remaining[size:]
            with suppress(GiveWay):
                logits = self.step([ids[at] for at in part], part, 0 if rest else keep)
                remaining = rest
            yield None
        return logits

    def compute_each(self, texts: list[list[int]], start: int) -> Steps[list[Tensor]]:
        """The KV of several texts, each as if it alone stood at `start`, from one step."""
        tokens = [token for text in texts for token in text]
        positions = [start + row for text in texts for row in range(len(text))]
        copies = self.kv.new_empty(*self.kv.shape[:3], len(tokens), self.kv.shape[4])
        while True:
            with suppress(GiveWay):
                self.step(tokens, positions, 0, copies)
                return list(copies.split([len(text) for text in texts], dim=3))
            yield None


def _through_modules(model: Any, ids: Tensor, step: Step, shift: int = 0) -> Tensor:
    positions = step.index[None] + shift
    inputs = {"input_ids": ids[None], "position_ids": positions, "use_cache": False, "step": step}
    if not (keep := step.watched):
        model.base_model(**inputs)
        return torch.empty(0)
    logits: Tensor = model(**inputs, logits_to_keep=keep).logits[0, -keep:].float()
    return logits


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
