"""A report is drawn from its trace. That holds the prompt, so it stays out of the report's dict."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple, Self


class Origin(StrEnum):
    REUSED = auto()
    REPAIRED = auto()
    COMPUTED = auto()


class Token(NamedTuple):
    text: str
    at_s: float
    entropy: float
    need: float | None


class Join(NamedTuple):
    """These chunks joined the prompt before the answer's token number `token`."""

    token: int
    ids: list[str]
    text: str


@dataclass(eq=False)
class Trace:
    prompt: str = ""
    ends: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    """This says where the KV of each token of the caller's prompt came from."""
    tokens: list[Token] = field(default_factory=list)
    joined: list[Any] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace)  # A report equals one that is made from its dict.

    def __deepcopy__(self, _: object) -> Self:
        lists = {
            name: list(getattr(self, name)) for name in ("origins", "tokens", "joined", "joins")
        }
        return replace(self, **lists)  # type: ignore[arg-type]
