"""What a job on the model's thread yields."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, TypeAlias, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Text:
    """The next piece of the answer. It is never taken back."""

    text: str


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


# `None` marks the end of a model step: the job may be cancelled there, or give way to another.
Steps: TypeAlias = Generator[Text | Notice | Wait | None, None, T]
