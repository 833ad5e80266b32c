"""The learned correction, applied to the working KV before and after its repair."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.folder import CalibrationChoice, Learned
from prefetch_rag.reuse.corrections.base import Corrected, Correction
from prefetch_rag.reuse.corrections.features import StoredTokens, describe_tokens
from prefetch_rag.reuse.corrections.network import CorrectionNetwork, observed_among
from prefetch_rag.reuse.planning import PrefillPlan
from prefetch_rag.scheduling.events import Steps

LOOK_ALIKE_SHARES = 5


@dataclass
class LearnedCorrection(Correction):
    learned: Learned
    rotation: Rotation
    name = "learned"

    def __post_init__(self) -> None:
        self.repair_share, self.look_alike_shares = self.learned.repair_share, LOOK_ALIKE_SHARES
        self.head_weights = self.learned.repair.head_weights

    @classmethod
    def of(cls, calibration: CalibrationChoice, runtime: Runtime) -> Self | None:
        if not (calibration.learned and runtime.rotation):
            return None
        calibration.learned.correction.to(runtime.device)
        return cls(calibration.learned, runtime.rotation)

    def correct(self, sequence: TunedSequence, plan: PrefillPlan) -> Steps[Corrected]:
        runs, rows = [run for _, run in plan.placements], plan.rows
        tokens = describe_tokens(plan.ids, runs, plan.question_first)
        planes = _Planes(self.learned.correction, sequence, self.rotation, tokens)
        if plan.repairs:
            among = [at for at in rows if at < runs[-1].positions.stop]
            yield from sequence.compute(plan.ids, among)
            planes.propagate(plan.repairs)
            rows = rows[len(among) :]
        predicted = self.learned.repair.errors(tokens).tolist()
        errors = dict(zip(tokens.positions.tolist(), predicted, strict=True))
        return Corrected(rows, {at: errors[at] for at in plan.stale}, set())


class _Planes:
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
