"""The interface of a compute back end: a way to run a model's forward pass over our KV cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from prefetch_rag.model.attention import Step
from prefetch_rag.model.backends.graphs import Graphs
from prefetch_rag.model.kv_transfer import KVTransfer
from prefetch_rag.model.placement import device_of
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.positions import Rotation, frequency_tables


class BackendError(Exception):
    """It suits the model, but failed. The next one runs, and each report has this message."""


class LoadRequest(NamedTuple):
    model: Any
    """Perhaps the user's. It must stay as it is."""
    fingerprint: str
    device: torch.device
    dtype: torch.dtype | None
    sample: list[int]
    """Tokens for the self-check."""


@dataclass
class Capabilities:
    plain_reason: str | None = None
    """Why the tuned path cannot run this model."""
    fixed_reason: str | None = None
    """Why its keys cannot be moved to other positions."""
    tuned_length: int = 0
    """The longest text that the tuned path serves."""
    table_of_layer: list[int | None] = field(default_factory=list)
    interleaved: bool = False
    can_resume: bool = False
    """On the plain path, it reads on rightly from a copy of its cache."""

    def rotation(self, model: Any) -> Rotation:
        tables = frequency_tables(model)
        rows = torch.zeros(len(self.table_of_layer), max(map(len, tables)), device=device_of(model))
        for row, table in zip(rows, self.table_of_layer, strict=True):
            if table is not None:  # a narrower layer is spread over the cache's width
                row[:: len(row) // len(tables[table])] = tables[table]
        return Rotation(rows, self.interleaved)


class Backend(ABC):
    capabilities: Capabilities
    """From `selfcheck.check`."""
    dtype_name: str
    """Of the weights. Saved prefixes are named by it."""
    description: str
    row_cost = 0.05
    """What one more row adds to a step of one, as a share of its time. Drafts follow it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        """A module with the `config`, the cache's `dtype`, and the rotary tables."""
        self.device = device_of(model)

    @classmethod
    @abstractmethod
    def load(cls, request: LoadRequest) -> Self | None:
        """Nothing where it is not meant for the model. Raises `BackendError`."""

    @classmethod
    def is_fastest(cls, request: LoadRequest) -> bool:
        """`load` asks this last, where a later back end may be faster on some machines."""
        return True

    @abstractmethod
    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        """Write each row's KV, and return the logits of the scored rows. A step holds one
        sequence's rows. The model is told that each position is `shift` further on."""

    def place(self, transfer: KVTransfer) -> bool:
        """Carry the transfer out faster than torch would, or return false."""
        return False

    def graphs(self, layers: list[tuple[Tensor, Tensor]]) -> Graphs | None:
        """Recorded steps over this cache, where the device has such."""
        return None

    def plain_sequence(self, reason: str) -> PlainSequence:
        """Needed only where the capabilities do not cover the model's whole window."""
        raise NotImplementedError(reason)
