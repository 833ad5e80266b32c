"""The corpus that ships with the package. All its facts are invented."""

import json
from importlib.resources import files
from typing import Any

FOLDER = files("prefetch_rag.cli") / "sample"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def rows(name: str) -> list[dict[str, Any]]:
    lines = (FOLDER / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


CORPUS = rows("corpus")
QUESTIONS = [row["question"] for row in rows("questions")]
