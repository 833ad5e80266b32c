"""Progress bars for the slow, one-time jobs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def progress(task: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Show a bar on stderr, if that is a terminal or a notebook. Yields what advances it."""
    console = Console(stderr=True)
    with Progress(
        TextColumn(task, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    ) as bar:
        task_id = bar.add_task(task, total=total)
        yield lambda: bar.advance(task_id)
