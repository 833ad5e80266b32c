"""python -m benchmarks.prefetching COMMAND FOLDER"""

import typer
from transformers.utils import logging

from benchmarks.prefetching.answers import answers
from benchmarks.prefetching.learning import adaptation, foresight
from benchmarks.prefetching.lookahead_fit import fit
from benchmarks.prefetching.recall import recall
from benchmarks.prefetching.waits import eager, waits

logging.set_verbosity_error()
logging.disable_progress_bar()
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (recall, answers, fit, waits, eager, foresight, adaptation):
    app.command()(command)
app()
