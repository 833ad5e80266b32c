"""A back end keeps each request's KV and runs the steps on it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from math import inf, prod
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from prefetch_rag.model.attention import Step
from prefetch_rag.model.device_memory import DeviceCopies, free_bytes
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.kv_layout import kv_shapes
from prefetch_rag.model.kv_transfer import StoredRows, place_by_torch
from prefetch_rag.model.placement import device_of
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.positions import Rotation, frequency_tables
from prefetch_rag.model.scores import Scores
from prefetch_rag.scheduling.events import Rows
from prefetch_rag.scheduling.scheduler import MAX_STEP_ROWS

T = TypeVar("T")

# Capacity comes in these units, so that the next request usually fits the same memory.
CAPACITY_UNIT = 256
SPARE_FACTOR = 2
# Copies of hot chunks may take this share of a GPU's free memory.
HOT_SHARE = 0.15


class BackendError(Exception):
    """A back end suits the model but failed. The next one runs, and reports have this message."""


class LoadRequest(NamedTuple):
    model: Any
    """The model may be the user's, so it must stay as it is."""
    fingerprint: str
    device: torch.device
    dtype: torch.dtype | None
    sample: list[int]
    """The self-check reads these tokens."""


@dataclass
class Capabilities:
    plain_reason: str | None = None
    """This says why the tuned path cannot run this model."""
    fixed_reason: str | None = None
    """This says why its keys cannot be moved to other positions."""
    tuned_length: int = 0
    """The tuned path serves texts of up to this length."""
    table_of_layer: list[int | None] = field(default_factory=list)
    interleaved: bool = False
    can_resume: bool = False
    """This says whether the plain path reads on correctly from a copy of its cache."""

    def rotation(self, model: Any) -> Rotation:
        tables = frequency_tables(model)
        rows = torch.zeros(len(self.table_of_layer), max(map(len, tables)), device=device_of(model))
        for row, table in zip(rows, self.table_of_layer, strict=True):
            if table is not None:  # a narrower layer is spread over the cache's width
                row[:: len(row) // len(tables[table])] = tables[table]
        return Rotation(rows, self.interleaved)


@dataclass
class Rates:
    """A device takes this long to compute, in seconds."""

    step_s: float
    """This is the time of a step of one row."""
    row_s: float
    """Each further row of a long step adds this."""


class Backend(ABC):
    """Only the model's thread may use a back end. Other code reaches it through a sequence."""

    capabilities: Capabilities
    """`selfcheck.check` found these."""
    dtype_name: str
    """This is the dtype of the weights. Saved prefixes are named by it."""
    description: str
    note: str | None = None
    """This says why its steps are slower than they should be. Every report repeats this."""
    rates: Rates | None = None
    """A back end has these if it may compute a chunk sooner than the chunk can be loaded."""
    step_rows = MAX_STEP_ROWS
    """An accelerator should read at most this many rows in one step."""
    takes_leaves = False
    """This says whether a step may have leaves, which are second guesses beside a draft."""
    scored_rows = sys.maxsize
    """One step can score this many rows without reading the weights twice."""
    row_cost = 0.05
    """One more row adds this share of its time to a step of one. Drafts follow it."""
    rough_cost = 1.0
    """A plan counts a rough row as this share of another."""
    longest_draft = 8
    """With its token, a draft this long has the most rows that the modules replay as a graph."""

    def __init__(self, model: Any) -> None:
        self.model = model
        """This module has the `config`, the cache's `dtype`, and the rotary tables."""
        self.device = device_of(model)
        self.dtype: torch.dtype = model.dtype
        self._spare: KVCache | None = None

    @classmethod
    @abstractmethod
    def load(cls, request: LoadRequest) -> Self | None:
        """Load the model, or return None if this back end is not meant for it.

        Raise `BackendError` if it is meant for the model and fails.
        """

    @classmethod
    def is_fastest(cls, request: LoadRequest) -> bool:
        """Say whether this back end beats the later ones on this machine. `load` asks this last."""
        return True

    @cached_property
    def kv_shapes(self) -> list[tuple[int, int]]:
        return kv_shapes(self.model.config.get_text_config())

    @cached_property
    def rotation(self) -> Rotation:
        return self.capabilities.rotation(self.model)

    def kv_bytes(self, tokens: int) -> int:
        return int(2 * tokens * sum(map(prod, self.kv_shapes)) * self.dtype.itemsize)

    def new_cache(self, capacity: int) -> KVCache:
        return KVCache(self.kv_shapes, capacity, self.dtype, self.device)

    def allocate(self, tokens: int, is_final: bool = False) -> KVCache:
        """Return room for one request. With `is_final`, it is not expected to need more.

        Fresh memory costs a page fault every 4 KB, so the cache that was freed last is used again.
        """
        spare, self._spare = self._spare, None
        # Without a limit, short requests under a mixed load would each hold a long one's memory.
        limit = SPARE_FACTOR * (tokens + CAPACITY_UNIT)
        if spare and tokens <= spare.capacity and not (is_final and spare.capacity > limit):
            return spare
        del spare
        # On a CPU, room that is never written takes no memory.
        roomy = tokens if is_final and self.device.type != "cpu" else tokens + tokens // 4
        capacity = roomy + -roomy % CAPACITY_UNIT
        return self._making_room(partial(self.new_cache, capacity))

    def grown(self, cache: KVCache, tokens: int) -> KVCache:
        """Return a cache with the same KV, and room for this many tokens."""
        grown = self.allocate(tokens)
        grown.restore(cache, cache.capacity)
        return grown

    def free(self, cache: KVCache) -> None:
        if cache.capacity:
            self._spare = cache

    def trim(self) -> None:
        """Give up the memory that is kept only to save time."""
        self._spare = None
        self._copies.clear()

    def place(self, cache: KVCache, runs: list[StoredRows]) -> None:
        """Decode, correct and rotate stored KV into a cache."""
        if self.device.type != "cpu":
            runs = self._making_room(partial(self._copies.of, runs))
        if rest := [run for run in runs if not self.place_by_kernel(cache, run)]:
            place_by_torch(rest, cache, self.rotation)

    def place_by_kernel(self, cache: KVCache, run: StoredRows) -> bool:
        """Place one run faster than torch would, or return False."""
        return False

    def step(self, batch: list[Rows]) -> list[Scores]:
        """Compute the rows of several requests in one pass, and return each one's logits."""
        steps = [rows.sequence.begin(rows.positions, rows.keep) for rows in batch]
        for step, rows in zip(steps, batch, strict=True):
            step.rough, step.is_greedy = rows.rough, rows.is_greedy
            step.choose, step.leaves = rows.choose, rows.leaves
        return self.score([token for rows in batch for token in rows.tokens], steps)

    def score(self, tokens: list[int], steps: list[Step]) -> list[Scores]:
        """Run `forward`, and return each step's rows. A device may summarise them meanwhile."""
        logits = iter(self.forward(tokens, steps, 0))
        return [list(islice(logits, step.scored)) for step in steps]

    @abstractmethod
    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        """Write each row's KV, and return the logits of the scored rows.

        A step holds one sequence's rows. The model is told that each position is `shift` further
        on.
        """

    def plain_sequence(self, reason: str) -> PlainSequence:
        """Return a sequence on the plain path.

        A back end needs this only if its capabilities do not cover the model's whole window.
        """
        raise NotImplementedError(reason)

    def _making_room(self, allocate: Callable[[], T]) -> T:
        try:
            return allocate()
        except torch.OutOfMemoryError:
            self.trim()
        return allocate()

    @cached_property
    def _copies(self) -> DeviceCopies:
        free = free_bytes(self.device)
        return DeviceCopies(self.device, HOT_SHARE * free if free < inf else 0)
