"""One request's working KV, and the step that fills it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.attention import Step, own_part
from prefetch_rag.model.attention_weights import attention_weights
from prefetch_rag.model.backends.base import Backend
from prefetch_rag.model.backends.graphs import Graphs
from prefetch_rag.model.copy_stream import CopyStream
from prefetch_rag.model.hidden_states import inner_state
from prefetch_rag.scheduling.events import Compute, Preempted, Rows, Steps

# Capacity grows in these units, so that the next request usually fits the same buffer.
CAPACITY_UNIT = 256


def kv_shapes(config: Any) -> list[tuple[int, int]]:
    """How many KV heads each layer has, and their width."""
    layers = range(config.num_hidden_layers)
    by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else None
    return [
        (
            getattr(own, "num_key_value_heads", None) or own.num_attention_heads,
            getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads,
        )
        for own in ([by_layer[at] for at in layers] if by_layer else [config] * len(layers))
    ]


def kv_heads(config: Any) -> tuple[int, int]:
    """The most that a layer has, and their greatest width."""
    heads, widths = zip(*kv_shapes(config), strict=True)
    return max(heads), max(widths)


class TunedSequence:
    """KV in one preallocated tensor, `[layers, key or value, heads, position, width]`.

    Any rows may be computed, in any state of the rest: prefill, repair, replay and checking
    drafts are all `step`. A row overwrites its own position and sees the positions before it.
    """

    fallback_reason = None

    def __init__(self, backend: Backend, should_preempt: Callable[[], bool] | None = None) -> None:
        model = backend.model
        config = model.config.get_text_config()
        heads, width = kv_heads(config)
        self.backend = backend
        self._shapes = kv_shapes(config)
        self._should_preempt = should_preempt
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._last: Step | None = None
        self._graphs: Graphs | None = None
        self.copy_stream = CopyStream(backend.device)
        self.windows: set[int | None] = set()
        self.kv = torch.empty(
            config.num_hidden_layers, 2, heads, 0, width, dtype=model.dtype, device=backend.device
        )

    def reserve(self, length: int) -> None:
        if length > (capacity := self.kv.shape[3]):
            roomy = length + length // 4
            grown = self._new_kv(roomy + -roomy % CAPACITY_UNIT)
            self.copy_stream.wait_for_all()
            grown[..., :capacity, :] = self.kv
            self.kv = grown
            parts = (own_part(kv, *shape) for kv, shape in zip(grown, self._shapes, strict=True))
            self._layers = [(keys[None], values[None]) for keys, values in parts]
            if not self.note and (graphs := self.backend.graphs(self._layers)):
                grown[..., capacity:, :] = 0
                self._graphs = graphs

    def _new_kv(self, rows: int) -> Tensor:
        """What smaller layers leave unused is stored with the rest, so it must hold numbers."""
        make = self.kv.new_empty if len(set(self._shapes)) == 1 else self.kv.new_zeros
        return make(*self.kv.shape[:3], rows, self.kv.shape[4])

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
        return self.backend.forward(tokens, [self._begin(positions, keep, copies)], shift)

    def _begin(self, positions: list[int], keep: int, copies: Tensor | None = None) -> Step:
        self.reserve(max(positions) + 1)
        step = Step(self._layers, positions, self._should_preempt, copies, scored=keep)
        step.copy_stream, self.windows, self._last = (
            self.copy_stream,
            step.windows,
            step if keep else None,
        )
        return step

    def attention_weights(self, position: int) -> Tensor:
        """How much a row that the last step scored attends to each position up to its own."""
        assert self._last
        return attention_weights(self._last, position)

    def queries(self) -> list[Tensor]:
        """Each layer's `[heads, rows, width]`, of the rows that the last step scored."""
        assert self._last
        return [each.rows for _, each in sorted(self._last.queries.items())]

    def inner_state(self, position: int) -> Tensor:
        """Of a row that the last step scored."""
        assert self._last
        if not self._last.hidden:
            raise PrefetchRagError("this model's layers do not show their hidden states")
        return inner_state(self._last, position)

    def compute(self, ids: list[int], positions: Iterable[int], keep: int = 0) -> Steps[Tensor]:
        """Any number of the positions of `ids`, in steps that the scheduler makes."""
        if not (positions := list(positions)):
            return torch.empty(0)
        yield (asked := Compute(Rows(self, [ids[at] for at in positions], positions, keep)))
        logits: Tensor = asked.logits.result(timeout=0)
        return logits

    def compute_each(self, texts: list[list[int]], start: int) -> Steps[list[Tensor]]:
        """The KV of several texts, each as if it alone stood at `start`, from one step."""
        tokens = [token for text in texts for token in text]
        positions = [start + row for text in texts for row in range(len(text))]
        copies = self._new_kv(len(tokens))
        while True:
            with suppress(Preempted):
                self.step(tokens, positions, 0, copies)
                return list(copies.split([len(text) for text in texts], dim=3))
            yield None


def step_together(batch: list[Rows]) -> list[Tensor]:
    """One pass for the rows of several sequences. Returns each one's logits."""
    if len(batch) == 1:
        return [batch[0].sequence.step(*batch[0][1:])]
    steps = [rows.sequence._begin(rows.positions, rows.keep) for rows in batch]
    tokens = [token for rows in batch for token in rows.tokens]
    logits = batch[0].sequence.backend.forward(tokens, steps, 0)
    return list(logits.split([rows.keep for rows in batch]))
