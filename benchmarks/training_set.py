"""Write the questions that the shipped parts may be trained on.

python -m benchmarks.training_set FOLDER... > questions.jsonl
"""

import json
from pathlib import Path

import typer

from benchmarks.data import read_questions


def main(data: list[Path]) -> None:
    for folder in data:
        for each in read_questions(folder, "train"):
            print(json.dumps({"question": each.text, "gold_ids": each.gold_ids}))


if __name__ == "__main__":
    typer.run(main)
