"""Every benchmark starts, and prints its setup and its tables, through these functions."""

from collections.abc import Callable, Iterable, Sequence

import torch
import typer
from transformers.utils import logging

from prefetch_rag.engine.facade import Engine
from prefetch_rag.model.backends.cpu import cpu_name


def run(main: Callable[..., None]) -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    typer.run(main)


def print_setup(engine: Engine, stock_dtype: object = None) -> None:
    threads = torch.get_num_threads()
    print(f"{engine.name} on {engine.device}; {cpu_name()}", end=" ")
    print(f"({torch.backends.cpu.get_cpu_capability()}), {threads} threads.")
    print(f"Ours: {engine.backend_description}.", f"Stock: {stock_dtype}." if stock_dtype else "")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table as Markdown."""
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
