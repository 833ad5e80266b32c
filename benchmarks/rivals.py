"""Other ways to choose repairs, from the literature, and a store without drift correction."""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any
from unittest.mock import patch

from benchmarks.cases import Case, make_engine
from prefetch_rag.engine import Engine
from prefetch_rag.model.attention import GiveWay
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse import late_repair, reader
from prefetch_rag.reuse.assemble import assemble
from prefetch_rag.reuse.drift import Drift
from prefetch_rag.reuse.library import Library
from prefetch_rag.store.sealed import Sealed

DEVIATION_LAYER = 2


def uncorrected_engine(model: str, cases: list[Case]) -> Engine:
    absent = Drift(Sealed({}, {"absent": "it is switched off"}))
    with patch.object(Library, "_remembered_or_fitted", lambda _: absent):
        return make_engine(model, cases, store="kv-uncorrected")


def _best(scores: dict[int, float], share: float) -> list[int]:
    return heapq.nlargest(math.ceil(share * len(scores)), scores, key=scores.__getitem__)


@contextmanager
def early_repair(_: Engine) -> Iterator[None]:
    """Ours, without the repair on doubt."""
    with patch.object(late_repair, "BUDGET", 0):
        yield


@contextmanager
def first_tokens_repair(engine: Engine) -> Iterator[None]:
    """As in EPIC: the first tokens of each chunk."""

    def choose(_w: object, _i: object, runs: Sequence[range], _q: str, share: float) -> list[int]:
        return _best({at: run.start - at for run in runs for at in run}, share)

    with early_repair(engine), patch.object(reader, "choose_repairs", choose):
        yield


@contextmanager
def deviation_repair(engine: Engine) -> Iterator[None]:
    """As in CacheBlend: the tokens whose values are furthest off in an early layer."""
    assembled: list[TunedSequence] = []
    layers = count()
    true = TunedSequence(engine.runtime.model, lambda: next(layers) > DEVIATION_LAYER)

    def choose(
        _w: object, ids: list[int], runs: Sequence[range], _q: str, share: float
    ) -> list[int]:
        nonlocal layers
        layers = count()
        with suppress(GiveWay):
            true.step(ids, list(range(len(ids))), keep=0)
        pair = (each.kv[DEVIATION_LAYER, 1, :, : len(ids)] for each in (true, assembled.pop()))
        off = (next(pair) - next(pair)).float().square().sum((0, 2)).tolist()
        return _best({at: off[at] for run in runs for at in run}, share)

    def noting(sequence: TunedSequence, *arguments: Any) -> None:
        assembled.append(sequence)
        assemble(sequence, *arguments)

    with early_repair(engine), patch.multiple(reader, choose_repairs=choose, assemble=noting):
        yield
