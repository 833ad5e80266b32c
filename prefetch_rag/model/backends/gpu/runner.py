"""The runner makes any step one upload, one graph replay and one download."""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefetch_rag.model.backends.gpu.batches import Part, batches_of, bucket_of, pack, unfilled
from prefetch_rag.model.backends.gpu.network import Network, Outputs
from prefetch_rag.model.backends.graphs import RECORDERS, Replay
from prefetch_rag.model.device_memory import pinned
from prefetch_rag.model.scores import CHOSEN


class Signals:
    """These are a replay's queries and hidden states, which few calls read.

    They are copied when they are read, or when the next replay would overwrite them.
    """

    def __init__(self, outputs: Outputs, rows: int) -> None:
        self._outputs = outputs
        self._rows = rows

    @cached_property
    def copies(self) -> tuple[Tensor, Tensor]:
        outputs, rows = self._outputs, self._rows
        return outputs.queries[:, :rows].clone(), outputs.hidden[:, :rows].clone()


class Result(NamedTuple):
    """A step leaves this of its scored rows."""

    logits: Tensor
    summaries: list[list[float]]
    signals: list[Signals]


class _Bucket(NamedTuple):
    block_rows: int
    array: np.ndarray
    staged: Tensor
    """This is the array's memory, which is pinned."""
    inputs: Tensor


class Runner:
    def __init__(self, network: Network, buckets: tuple[int, ...]) -> None:
        self.network = network
        self.buckets = buckets
        self._device = network.summaries.device
        self._buckets = {rows: self._new_bucket(rows) for rows in reversed(buckets)}
        self._graphs: dict[int, Replay] = {}
        self._signals: Callable[[], Signals | None] = lambda: None

    def warm_up(self) -> None:
        """Compile every kernel, on rows that are all padding. A graph could not hold that work."""
        for rows, bucket in self._buckets.items():
            pack([], bucket.array, bucket.block_rows, 0)
            self.network.forward(bucket.inputs.copy_(bucket.staged), rows)

    def record(self) -> None:
        """Record a graph for each bucket, or raise and keep none.

        They share their working memory, so the largest goes first.
        """
        forward, buckets = self.network.forward, self._buckets
        works: list[Replay] = [partial(forward, it.inputs, rows) for rows, it in buckets.items()]
        replays = RECORDERS[self._device.type](works, self._device)
        self._graphs = dict(zip(buckets, replays, strict=True))

    def drop_graphs(self) -> None:
        self._graphs = {}

    def run(self, parts: list[Part], shift: int, before_each: Callable[[], None]) -> Result:
        """Compute these rows, in as few replays as will hold them."""
        results = []
        for batch in batches_of(parts, self.buckets[-1]):
            before_each()
            results.append(self._replay(batch, shift))
        if len(results) == 1:
            return results[0]
        return Result(
            torch.cat([each.logits for each in results]),
            [summary for each in results for summary in each.summaries],
            [each.signals[0] for each in results],
        )

    def _replay(self, batch: list[Part], shift: int) -> Result:
        if still_held := self._signals():
            _ = still_held.copies
        bucket = self._buckets[rows := bucket_of(batch, self.buckets)]
        kept = pack(batch, bucket.array, bucket.block_rows, shift)
        try:
            self._launch(rows)
            # The host queues this work while the device is busy with the replay.
            logits = self.network.outputs.logits[:kept].clone()
            self._choose(batch, logits)
            self._signals = weakref.ref(signals := Signals(self.network.outputs, kept))
        finally:  # the array must not change before the device has read it
            summaries = self._download(kept)
        return Result(logits, summaries, [signals])

    def _launch(self, rows: int) -> None:
        bucket = self._buckets[rows]
        bucket.inputs.copy_(bucket.staged, non_blocking=True)
        if replay := self._graphs.get(rows):
            replay()
        else:
            self.network.forward(bucket.inputs, rows)

    def _choose(self, batch: list[Part], logits: Tensor) -> None:
        slot = 0
        for part in batch:
            if part.choose and part.keep:
                tokens = part.choose(logits[slot : slot + part.keep])
                self.network.summaries[slot : slot + len(tokens), CHOSEN] = tokens
            slot += part.keep

    def _download(self, kept: int) -> list[list[float]]:
        """Return the scored rows' summaries. This is the step's one wait for the device.

        It waits even without a scored row, so that a new call never finds many steps queued.
        """
        summaries: list[list[float]] = self.network.summaries[: max(1, kept)].tolist()
        return summaries[:kept]

    def _new_bucket(self, rows: int) -> _Bucket:
        staged = pinned(torch.from_numpy(unfilled(rows)), self._device)
        inputs = torch.empty(staged.shape, dtype=staged.dtype, device=self._device)
        return _Bucket(self.network.heads.block_rows(rows), staged.numpy(), staged, inputs)
