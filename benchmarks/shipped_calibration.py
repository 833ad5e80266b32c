"""Make a calibration that ships with the package, on real questions and their passages.

python -m benchmarks.shipped_calibration FOLDER... --model M --minutes N --out DIR
"""

import random
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.data import read_corpus, read_questions
from benchmarks.output import run
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.calibrating import calibrate_model
from prefetch_rag.training.reuse.mixture import Source
from prefetch_rag.training.reuse.topics import Corpus, Topic, with_cut_questions

MAX_CHARACTERS = 1300


def questions_of(data: list[Path]) -> Source:
    """Return a source of topics from these sets, with the questions of the `train` split alone."""
    sets = []
    for folder in data:
        texts = (each.page_content.strip() for each in read_corpus(folder))
        corpus = Corpus([text for text in texts if len(text) < MAX_CHARACTERS])
        sets.append((corpus, read_questions(folder, "train")))

    def topic(draw: random.Random) -> Topic:
        corpus, questions = draw.choice(sets)
        question = draw.choice(questions).text
        return with_cut_questions(corpus.search(question), draw, [question])

    return topic


def main(
    data: list[Path],
    out: Annotated[Path, typer.Option()],
    model: str = DEFAULT_MODEL,
    minutes: float = 30,
) -> None:
    calibrate_model(model, questions_of(data), " ".join(each.name for each in data), minutes, out)


if __name__ == "__main__":
    run(main)
