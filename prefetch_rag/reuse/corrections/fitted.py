"""The quick fit alone, which every model has."""

from typing import Self

from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.folder import CalibrationChoice
from prefetch_rag.reuse.corrections.base import Corrected, Correction
from prefetch_rag.reuse.planning import PrefillPlan
from prefetch_rag.scheduling.events import Steps

FITTED_SHARE = 0.15
# A look-alike's KV is about three times further off than another's.
LOOK_ALIKE_ERROR = 3**2


class FittedCorrection(Correction):
    name = "fitted"
    repair_share = FITTED_SHARE

    @classmethod
    def of(cls, calibration: CalibrationChoice, runtime: Runtime) -> Self:
        return cls()

    def correct(self, sequence: TunedSequence, plan: PrefillPlan) -> Steps[Corrected]:
        yield from ()
        errors = {at: LOOK_ALIKE_ERROR if at in plan.look_alikes else 1.0 for at in plan.stale}
        return Corrected(plan.rows, errors, plan.look_alikes.intersection(plan.stale))
