"""These command-line options are shared by several of the benchmarks."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[Path, typer.Option(help="Answers are kept here, and a later run resumes.")]
Questions = Annotated[int, typer.Option(help="Take this many from each folder.")]
Subjects = Annotated[int, typer.Option(help="Ask this many questions in one.")]
K = Annotated[int, typer.Option(help="Each search returns this many chunks.")]
