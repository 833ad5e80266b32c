"""`Components` lists the replaceable parts of an engine, with their defaults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefetch_rag.model.backends.base import Backend
from prefetch_rag.model.backends.selection import BACKENDS
from prefetch_rag.model.drafts import Drafter
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.reuse.repair.policy import RepairPolicy
from prefetch_rag.reuse.repair.query_guided import query_guided

# The first is the default.
REPAIR_POLICIES: tuple[RepairPolicy, ...] = (query_guided,)


@dataclass
class Components:
    """This names the parts that an engine is built from. Tests and benchmarks pass their own."""

    backends: Sequence[type[Backend]] = BACKENDS
    repair_policy: RepairPolicy = REPAIR_POLICIES[0]
    sampler: Callable[..., Sampler] = Sampler
    drafter: type[Drafter] = Drafter
