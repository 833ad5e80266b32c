"""Run one of the prefetching benchmarks: python -m benchmarks.prefetching COMMAND FOLDER..."""

import typer
from transformers.utils import logging

from benchmarks.prefetching.answers import answers
from benchmarks.prefetching.ceiling import ceiling
from benchmarks.prefetching.foresight import foresight
from benchmarks.prefetching.lookahead_fit import fit
from benchmarks.prefetching.recall import recall
from benchmarks.prefetching.table import table

logging.set_verbosity_error()
logging.disable_progress_bar()
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (recall, answers, ceiling, table, foresight, fit):
    app.command()(command)
app()
