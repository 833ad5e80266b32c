"""What a job on the model's thread yields."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Text:
    """The next piece of the answer. It is never taken back."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """The next piece of what the model thinks before it answers."""

    text: str


@dataclass(frozen=True)
class Called:
    """The answer's tool calls, each a name with its arguments. They come last."""

    calls: list[Any]


@dataclass(frozen=True)
class Notice:
    """Something that callbacks and tracers are told as it happens."""

    kind: Literal["prefetch", "join", "miss"]
    data: dict[str, Any]


@dataclass(frozen=True)
class Wait:
    """Park the job until the future is done or `time.monotonic()` passes the deadline."""

    future: Future[Any]
    deadline: float = inf


class Rows(NamedTuple):
    """Tokens to compute in a sequence, each at its position."""

    sequence: Any
    tokens: list[int]
    positions: list[int]
    keep: int
    """How many of the last need logits."""
    rough: frozenset[int] = frozenset()
    """These positions may be computed with less precision."""
    is_greedy: bool = False
    """Only the best token will be picked, so the logits of unlikely ones may be less precise."""

    def head(self, count: int) -> "Rows":
        """The first rows, or all where that would split those that need logits."""
        if len(self.tokens) - count < max(self.keep, 1):
            return self
        return self._replace(tokens=self.tokens[:count], positions=self.positions[:count], keep=0)

    def after(self, count: int) -> "Rows":
        return self._replace(tokens=self.tokens[count:], positions=self.positions[count:])


@dataclass(eq=False)
class Compute:
    """Park the job until the scheduler has put all these rows through the model."""

    rows: Rows
    """Those that are still to do."""
    logits: Future[Any] = field(default_factory=Future)

    def advance(self, done: Rows, logits: Any) -> None:
        self.rows = self.rows.after(len(done.tokens))
        if not self.rows.tokens:
            self.logits.set_result(logits)


class Preempted(Exception):
    """Ends a step between two layers. A step can always be run again from its start."""


# At `None`, the job may be cancelled, or give way to another.
Steps: TypeAlias = Generator[Text | Reasoning | Called | Notice | Wait | Compute | None, None, T]
