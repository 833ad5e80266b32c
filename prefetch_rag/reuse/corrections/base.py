"""The interface of a correction. It gets KV that has had the quick fit's drift correction."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, Self

from torch import Tensor

from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.calibration.folder import CalibrationChoice
from prefetch_rag.reuse.planning import PrefillPlan
from prefetch_rag.scheduling.events import Steps


class Corrected(NamedTuple):
    rows: list[int]
    """Those of the plan that are still to compute. The last is always among them."""
    errors: dict[int, float]
    """How far off each stale token probably is. Decode-time repair weighs them by it."""
    look_alikes: set[int]
    """Stale tokens that decode-time repair must compute all together, or not at all."""


class Correction(ABC):
    name: Literal["learned", "fitted"]
    """For `Report.calibration`."""
    repair_share: float
    """The default."""
    look_alike_shares: float = 1
    """Look-alikes get this many times the repair share."""
    head_weights: Tensor | None = None
    """How much each head's attention counts in decode-time repair."""

    @classmethod
    @abstractmethod
    def of(cls, calibration: CalibrationChoice, runtime: Runtime) -> Self | None:
        """Nothing if the calibration lacks what it needs."""

    @abstractmethod
    def correct(self, sequence: TunedSequence, plan: PrefillPlan) -> Steps[Corrected]:
        """The stored KV is in place, and some of it will stay stale."""
