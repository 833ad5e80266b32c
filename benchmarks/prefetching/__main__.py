"""python -m benchmarks.prefetching {waits,answers,eager,foresight,adaptation} FOLDER"""

import typer
from transformers.utils import logging

from benchmarks.prefetching.answers import answers
from benchmarks.prefetching.learning import adaptation, foresight
from benchmarks.prefetching.waits import eager, waits

logging.set_verbosity_error()
logging.disable_progress_bar()
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (waits, answers, eager, foresight, adaptation):
    app.command()(command)
app()
