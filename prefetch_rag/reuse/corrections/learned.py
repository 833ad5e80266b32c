"""The learned correction, applied to the working KV before and after its repair."""

from dataclasses import dataclass
from typing import Self

from prefetch_rag.model.positions import Rotation
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.folder import CalibrationChoice, Learned
from prefetch_rag.reuse.corrections.base import Corrected, Correction
from prefetch_rag.reuse.corrections.features import describe_tokens
from prefetch_rag.reuse.corrections.planes import Planes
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
        planes = Planes(self.learned.correction, sequence, self.rotation, tokens)
        if plan.repairs:
            among = [at for at in rows if at < runs[-1].positions.stop]
            yield from sequence.compute(plan.ids, among)
            planes.propagate(plan.repairs)
            rows = rows[len(among) :]
        predicted = self.learned.repair.errors(tokens).tolist()
        errors = dict(zip(tokens.positions.tolist(), predicted, strict=True))
        return Corrected(rows, {at: errors[at] for at in plan.stale}, set())
