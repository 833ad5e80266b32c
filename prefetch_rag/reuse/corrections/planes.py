"""Applying the correction network to a sequence's working KV."""

import torch
from torch import Tensor

from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.corrections.features import StoredTokens
from prefetch_rag.reuse.corrections.network import CorrectionNetwork, observed_among


class Planes:
    """The part of a sequence's KV that the network corrects. Making one applies its prediction."""

    def __init__(
        self,
        correction: CorrectionNetwork,
        sequence: TunedSequence,
        rotation: Rotation,
        tokens: StoredTokens,
    ) -> None:
        self._correction = correction
        self._sequence = sequence
        self._tokens = tokens.to(sequence.kv.device)
        layers, is_value, heads = correction.planes.T
        self._planes = (2 * layers + is_value) * sequence.kv.shape[2] + heads
        self._rotation = Rotation(rotation.frequencies[layers[is_value == 0]], rotation.interleaved)
        sequence.copy_stream.wait_for_all()
        positions = self._tokens.positions
        self._predicted = correction.predict(self._read(positions), self._tokens)
        self._write(positions, self._predicted.clone())

    def propagate(self, repaired: list[int]) -> None:
        """Once these positions have been computed again, and before the question is."""
        positions = self._tokens.positions
        is_repaired = torch.isin(positions, positions.new_tensor(repaired))
        observed = observed_among(is_repaired)
        true = self._read(positions[observed])
        kv = self._correction.propagate(self._predicted, self._tokens, observed, true)
        self._write(positions[~is_repaired], kv[:, ~is_repaired])

    def _rows(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cache as a matrix, and the rows of it that are meant."""
        kv = self._sequence.kv
        return kv.view(-1, kv.shape[4]), (self._planes[:, None] * kv.shape[3] + positions).flatten()

    def _read(self, positions: Tensor) -> Tensor:
        matrix, rows = self._rows(positions)
        kv = matrix.index_select(0, rows).float().view(len(self._planes), len(positions), -1)
        self._turn(kv, -positions)
        return kv

    def _write(self, positions: Tensor, kv: Tensor) -> None:
        matrix, rows = self._rows(positions)
        self._turn(kv, positions)
        matrix.index_copy_(0, rows, kv.flatten(0, 1).to(matrix.dtype))

    def _turn(self, kv: Tensor, positions: Tensor) -> None:
        if keys := len(self._rotation.frequencies):
            self._rotation.rotate_(kv[:keys, None], *self._rotation.tables(positions))
