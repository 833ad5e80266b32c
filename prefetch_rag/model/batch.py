"""Steps that several calls share. Each asks for its rows, and gives up its turn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from prefetch_rag.model.attention import Preempted
from prefetch_rag.scheduling.events import Steps

T = TypeVar("T")

MAX_STEP_ROWS = 512
# A token with its draft and its repairs is no more than this, and is never cut.
SHORT_ROWS = 64
# With this many calls, a CPU's step is bound by arithmetic, and a draft's rows are no longer free.
CROWD = 3


class Part(NamedTuple):
    sequence: Any
    tokens: list[int]
    positions: list[int]
    keep: int
    """How many of the last are scored."""

    def cut(self, count: int) -> tuple["Part", "Part | None"]:
        if len(self.tokens) - count < max(self.keep, 1):
            return self, None
        first = self._replace(tokens=self.tokens[:count], positions=self.positions[:count], keep=0)
        return first, self._replace(tokens=self.tokens[count:], positions=self.positions[count:])


def share_rows(wanted: list[int], long_rows: int) -> list[int]:
    """How many rows each call gets in the next step. The oldest stands first.

    Long reads split `long_rows`: half goes to the oldest, so that none starves, and the rest to
    the shortest, which has its first token soonest.
    """
    shares, room = [0] * len(wanted), MAX_STEP_ROWS
    for call, rows in enumerate(wanted):
        if rows <= min(SHORT_ROWS, room):
            shares[call], room = rows, room - rows
    long = [call for call, rows in enumerate(wanted) if rows > SHORT_ROWS]
    if len(long) == 1:
        # Even parts, so that the last is never a small step that reads all weights again.
        shares[long[0]] = wanted[long[0]] // -(-wanted[long[0]] // long_rows)
    elif long:
        shares[long[0]] = min(wanted[long[0]], long_rows // 2)
        room = long_rows - shares[long[0]]
        for call in sorted(long, key=wanted.__getitem__):
            more = min(wanted[call] - shares[call], room)
            shares[call], room = shares[call] + more, room - more
    return shares


@dataclass(eq=False)
class _Ask(Generic[T]):
    rows: Part
    outcome: T | Exception | None = None


class Batch(Generic[T]):
    """The worker resumes its calls in turn. So when one finds that no step has run since it gave
    up its turn, every other has had the chance to ask, and it runs the step for all."""

    def __init__(self, step: Callable[[list[Part]], list[T]], is_cpu: bool) -> None:
        self.calls = 0
        self._step = step
        self._is_cpu = is_cpu
        self._asks: list[_Ask[T]] = []
        self._steps = 0

    @property
    def is_crowded(self) -> bool:
        return self._is_cpu and self.calls >= CROWD

    def compute(self, rows: Part) -> Steps[T]:
        self._asks.append(ask := _Ask[T](rows))
        try:
            while ask.outcome is None:
                seen = self._steps
                yield None
                if self._steps == seen:
                    self._run()
        finally:
            self._asks.remove(ask)
        if isinstance(ask.outcome, Exception):
            raise ask.outcome
        return ask.outcome

    def _run(self) -> None:
        self._steps += 1
        asks = [ask for ask in self._asks if ask.outcome is None]
        shares = share_rows([len(ask.rows.tokens) for ask in asks], self._long_rows())
        self._serve({ask: share for ask, share in zip(asks, shares, strict=True) if share})

    def _long_rows(self) -> int:
        """Everyone waits for a step: those who share it, and the next call to arrive."""
        if not self._is_cpu:
            return MAX_STEP_ROWS
        return SHORT_ROWS if self.calls > 1 else MAX_STEP_ROWS // 2

    def _serve(self, shares: dict[_Ask[T], int]) -> None:
        cuts = [ask.rows.cut(share) for ask, share in shares.items()]
        try:
            results = self._step([now for now, _ in cuts])
        except Preempted:
            return
        except Exception as error:
            for ask, share in shares.items():
                if len(shares) == 1:
                    ask.outcome = error
                else:  # one call's fault must not end the others
                    self._serve({ask: share})
            return
        for ask, (_, later), result in zip(shares, cuts, results, strict=True):
            if later:
                ask.rows = later
            else:
                ask.outcome = result
