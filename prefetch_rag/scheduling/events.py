"""A job on the model's thread yields these events."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Text:
    """This is the next piece of the answer. It is never taken back."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """This is the next piece of what the model thinks before it answers."""

    text: str


@dataclass(frozen=True)
class Called:
    """These are the answer's tool calls, each a name with its arguments. They come last."""

    calls: list[Any]


@dataclass(frozen=True)
class Notice:
    """Callbacks and tracers are told this as it happens."""

    kind: Literal["prefetch", "join", "miss"]
    data: dict[str, Any]


@dataclass(frozen=True)
class Wait:
    """Park the job until the future is done or `time.monotonic()` passes the deadline."""

    future: Future[Any]
    deadline: float = inf


class Rows(NamedTuple):
    """These tokens are to be computed in a sequence, each at its position."""

    sequence: Any
    tokens: list[int]
    positions: list[int]
    keep: int
    """This many of the last need logits."""
    rough: frozenset[int] = frozenset()
    """These positions may be computed with less precision."""
    is_greedy: bool = False
    """Only the best token will be picked, so the logits of unlikely ones may be less precise."""
    choose: Callable[[Any], Any] | None = None
    """A back end may call this with the logits, so that tokens are chosen within the step."""
    leaves: tuple[int, ...] = ()
    """The last rows stand at these positions. `positions` only says where their KV goes."""

    def head(self, count: int) -> "Rows":
        """Return the first rows, or all where that would split those that need logits."""
        if len(self.tokens) - count < max(self.keep, 1):
            return self
        return Rows(
            self.sequence,
            self.tokens[:count],
            self.positions[:count],
            0,
            self.rough,
            self.is_greedy,
        )

    def after(self, count: int) -> "Rows":
        return self._replace(tokens=self.tokens[count:], positions=self.positions[count:])


@dataclass(eq=False)
class Compute:
    """Park the job until the scheduler has put all these rows through the model."""

    rows: Rows
    """These rows are still to do."""
    logits: Future[Any] = field(default_factory=Future)

    def advance(self, done: Rows, logits: Any) -> None:
        if done is self.rows:
            self.logits.set_result(logits)
        else:
            self.rows = self.rows.after(len(done.tokens))


class Preempted(Exception):
    """This ends a step between two layers. A step can always be run again from its start."""


# At `None`, the job may be cancelled, or give way to another.
Steps: TypeAlias = Generator[Text | Reasoning | Called | Notice | Wait | Compute | None, None, T]
