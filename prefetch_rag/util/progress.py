"""Progress bars for the slow, one-time jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

SHOW_PROGRESS = ContextVar("show_progress", default=True)


@contextmanager
def progress(task: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Show a bar on stderr, if that is a terminal or a notebook.

    This yields a function that advances the bar, and that takes a remark to show beside it.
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
    is_seen = find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    with Progress(
        TextColumn(task, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[remark]}", markup=False),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (SHOW_PROGRESS.get() and is_seen),
    ) as bar:
        task_id = bar.add_task(task, total=total, remark="")
        yield lambda remark="": bar.update(task_id, advance=1, remark=remark)
