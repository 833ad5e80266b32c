"""A question set is a folder with `corpus.jsonl` and `questions.jsonl`, split by question."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from langchain_core.documents import Document

from prefetch_rag.chunk import content_hash

Split = Literal["tune", "test", "train"]
TEST_QUESTIONS = 150
SAMPLE = Path(__file__).parents[1] / "prefetch_rag" / "cli" / "sample"


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    answers: list[str]
    gold_ids: Sequence[str] = ()
    parts: Sequence[Sequence[str]] = ()
    """Where a full answer holds several things, these are the accepted forms of each."""


def read_corpus(folder: Path) -> list[Document]:
    rows = read_rows(folder / "corpus.jsonl")
    return [Document(row["text"], id=str(row["id"])) for row in rows]


def read_questions(folder: Path, split: Split) -> list[Question]:
    """Return one split of a set's questions, in a fixed shuffle.

    A quarter are for tuning. Of the rest, the first `TEST_QUESTIONS` are for testing, and the
    others for training.
    """
    rows = read_rows(folder / "questions.jsonl")
    hashed = sorted((int(content_hash(row["question"]), 16), at) for at, row in enumerate(rows))
    chosen = [rows[at] for number, at in hashed if (number % 4 == 0) == (split == "tune")]
    if split != "tune":
        chosen = chosen[:TEST_QUESTIONS] if split == "test" else chosen[TEST_QUESTIONS:]
    return [
        Question(
            str(row["id"]),
            row["question"],
            row["answers"],
            row.get("gold_ids", ()),
            row.get("short_answers", ()),
        )
        for row in chosen
    ]


def several_subjects(questions: list[Question], count: int) -> list[Question]:
    """Join every `count` questions into one, by turns as a numbered list and in one line."""
    joined = []
    for number in range(len(questions) // count):
        own = questions[number * count : (number + 1) * count]
        texts = [each.text.strip().rstrip("?") + "?" for each in own]
        listed = ["Answer each of these.", *(f"{n}. {it}" for n, it in enumerate(texts, 1))]
        joined.append(
            Question(
                own[0].id,
                " ".join(texts) if number % 2 else "\n".join(listed),
                [" ".join(each.answers[0] for each in own)],
                [id for each in own for id in each.gold_ids],
                [part for each in own for part in each.parts or [each.answers]],
            )
        )
    return joined


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]
