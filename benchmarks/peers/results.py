"""These are the lines of a run's file. Each is appended as soon as it has been measured."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from benchmarks.data import read_rows
from benchmarks.workloads.judging import Judged

OURS = "prefetch-rag"


class Streamed(BaseModel):
    text: str
    ticks: list[tuple[int, float]]
    """So many characters had arrived after so many seconds. The answer's end counts as one."""
    prompt_tokens: int
    output_tokens: int

    def seconds_to(self, characters: int) -> float:
        return next(seconds for count, seconds in self.ticks if count >= characters)


class Line(BaseModel):
    file: str


class Start(Line):
    """This is the first use of a file, from the LLM's constructor to its first stored chunk."""

    seconds: float
    prefill_s: float
    """A full prefill of 1,000 tokens takes this long."""
    file_mb: float
    peak_mb: float
    """Memory is counted from what the process held before the constructor."""


class Race(Line):
    """Every arm answers the first prompt of a group."""

    workload: str
    number: int
    machine: str
    golds: list[str]
    answers: dict[str, Streamed]
    instructions: dict[str, list[str]]
    report: dict[str, Any]
    peak_mb: float
    kv_mb: float
    """This is the call's own KV, and what memory keeps of it and of the calls before it."""

    def seconds(self, arm: str) -> tuple[float, float]:
        """Return the times to the first token, and to the length of the shortest answer."""
        length = min(len(each.text) for each in self.answers.values()) + 1
        return self.answers[arm].seconds_to(1), self.answers[arm].seconds_to(length)


class Scored(Line):
    """Our answers to all prompts of a group are paired with those after a full prefill."""

    workload: str
    number: int
    judged: list[Judged]


Kind = TypeVar("Kind", bound=Line)


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def add(self, line: Line) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            print(f'{{"{type(line).__name__}": {line.model_dump_json()}}}', file=file)

    def of(self, kind: type[Kind]) -> dict[str, list[Kind]]:
        """Return the lines of one kind, by the name of their GGUF file."""
        lines: dict[str, list[Kind]] = {}
        for row in read_rows(self._path):
            if fields := row.get(kind.__name__):
                lines.setdefault(fields["file"], []).append(kind(**fields))
        return lines
