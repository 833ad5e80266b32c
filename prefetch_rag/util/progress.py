"""This module shows the progress of slow jobs on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from importlib.util import find_spec

IN_FOREGROUND = ContextVar("in_foreground", default=True)
# The first line comes after so many seconds. The wait then doubles, up to the second figure.
FIRST_LINE_S, LAST_LINE_S = 10.0, 60.0

Advance = Callable[..., None]


@contextmanager
def progress(task: str, total: int | None, is_awaited: bool = False) -> Iterator[Advance]:
    """Show a bar in a terminal or a notebook, and now and then a line in a pipe or a log.

    A job in the background shows nothing, unless it `is_awaited`, and then it gets lines.
    This yields a function that counts one unit as done, and takes a remark to show beside that.
    """
    # rich is imported here, because the package's import must stay quick for `--help`.
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    console = Console(stderr=True)
    # Without its widgets, a notebook would get a warning in place of the bar.
    can_draw = find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    if not (IN_FOREGROUND.get() and can_draw):
        yield _Lines(task, total) if IN_FOREGROUND.get() or is_awaited else lambda remark="": None
        return
    with Progress(
        TextColumn(task, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[remark]}", markup=False),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        task_id = bar.add_task(task, total=total, remark="")
        yield lambda remark="": bar.update(task_id, advance=1, remark=remark)


class _Lines:
    def __init__(self, task: str, total: int | None) -> None:
        self._task, self._total, self._done = task, total, 0
        self._began = time.monotonic()
        self._due_s = FIRST_LINE_S

    def __call__(self, remark: str = "") -> None:
        self._done += 1
        if (spent := time.monotonic() - self._began) < self._due_s:
            return
        self._due_s = spent + min(spent, LAST_LINE_S)
        parts = [f"{self._task}: {self._done}" + (f" of {self._total}" if self._total else "")]
        if self._total and self._done < self._total:
            left = timedelta(seconds=round(spent * (self._total / self._done - 1)))
            parts.append(f"{left} left")
        print(", ".join(filter(None, [*parts, remark])), file=sys.stderr, flush=True)
