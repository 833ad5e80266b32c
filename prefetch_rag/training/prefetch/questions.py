"""Questions are read from JSONL of `{question, gold_ids}`, or from text with one on each line."""

from pathlib import Path
from typing import Any, NamedTuple

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.corpus.files import read_text
from prefetch_rag.corpus.reading import TEXT_SUFFIXES
from prefetch_rag.corpus.records import read_records


class Question(NamedTuple):
    text: str
    gold_ids: tuple[str, ...] = ()
    """These documents answer the question. They may be unknown."""
    answers: Any = None
    """These are its gold answers as the file gives them. Only `compare` reads them."""

    @property
    def number(self) -> int:
        """Return a hash that settles its order, prompt and split, whatever the others are."""
        return int(content_hash(self.text), 16)


def read_questions(paths: list[Path]) -> list[Question]:
    """Return each distinct question once, in a fixed shuffle."""
    read = {each.text: each for path in paths for each in read_question_file(path)}
    return sorted(read.values(), key=lambda question: question.number)


def read_question_file(path: Path) -> list[Question]:
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return read_records(path, _question)
    lines = (line.removeprefix("\ufeff").strip() for line in read_text(path).split("\n"))
    return [Question(line) for line in lines if line]


def _question(fields: Any) -> Question:
    text = fields.get("question") if isinstance(fields, dict) else None
    if not (isinstance(text, str) and text.strip()):
        raise ValueError('expected an object with a "question" string')
    if not isinstance(gold_ids := fields.get("gold_ids") or [], list):
        raise ValueError('"gold_ids" must be a list of document ids')
    ids = tuple(well_formed(str(id)) for id in gold_ids)
    return Question(well_formed(text).strip(), ids, fields.get("answers"))
