"""Any step as one upload, one graph replay and one download."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from prefetch_rag.model.backends.gpu.batches import Part, batches_of, bucket_of, packed
from prefetch_rag.model.backends.gpu.network import Network, Outputs
from prefetch_rag.model.backends.graphs import RECORDERS, Replay


class Runner:
    def __init__(self, network: Network, buckets: tuple[int, ...]) -> None:
        self.network = network
        self.buckets = buckets
        self._device = network.summaries.device
        self._block_rows = {rows: network.heads.block_rows(rows) for rows in buckets}
        self._graphs: dict[int, tuple[Tensor, Replay]] = {}

    def warm_up(self) -> None:
        """Compile every kernel, on rows that are all padding. A graph could not hold that work."""
        for rows in self.buckets:
            self.network.forward(self._blank(rows), rows)

    def record(self) -> None:
        """Record a graph for each bucket, or raise and keep none.

        They share their working memory, so the largest goes first.
        """
        record = RECORDERS[self._device.type]
        inputs = {rows: self._blank(rows) for rows in reversed(self.buckets)}
        works: list[Replay] = [
            partial(self.network.forward, array, rows) for rows, array in inputs.items()
        ]
        replays = record(works, self._device)
        self._graphs = {rows: (inputs[rows], it) for rows, it in zip(inputs, replays, strict=True)}

    def drop_graphs(self) -> None:
        self._graphs = {}

    def run(
        self, parts: list[Part], shift: int, before_each: Callable[[], None]
    ) -> tuple[Outputs, list[list[float]]]:
        """Compute these rows. Returns copies of the outputs, and each scored row's summary."""
        pieces, summaries = [], []
        for batch in batches_of(parts, self.buckets[-1]):
            before_each()
            rows, kept = bucket_of(batch, self.buckets), sum(part.keep for part in batch)
            array = packed(batch, rows, self._block_rows[rows], shift)
            self._launch(torch.from_numpy(array), rows)
            logits, queries, hidden = (each[:, :kept] for each in self.network.outputs)
            pieces.append(
                Outputs(logits.to(torch.float32, copy=True), queries.clone(), hidden.clone())
            )
            summaries += self._download(kept)
        if len(pieces) == 1:
            return pieces[0], summaries
        return Outputs(*(torch.cat(each, 1) for each in zip(*pieces, strict=True))), summaries

    def _launch(self, array: Tensor, rows: int) -> None:
        if graph := self._graphs.get(rows):
            inputs, replay = graph
            inputs.copy_(array, non_blocking=True)
            replay()
        else:
            self.network.forward(array.to(self._device), rows)

    def _download(self, kept: int) -> list[list[float]]:
        """This is the step's one wait for the device.

        It waits even without a scored row, so that a new call never finds many steps queued.
        """
        summaries: list[list[float]] = self.network.summaries[: max(1, kept)].tolist()
        return summaries[:kept]

    def _blank(self, rows: int) -> Tensor:
        array = packed([], rows, self._block_rows[rows], 0)
        return torch.from_numpy(array).to(self._device)
