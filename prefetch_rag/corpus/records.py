"""JSONL files, and records of `{id, title, text}`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import read_text, unix_lines
from prefetch_rag.errors import PrefetchRagError

T = TypeVar("T")


def read_records(path: Path, parse: Callable[[Any], T]) -> list[T]:
    """A JSONL file. `parse` gets each line's value, and raises `ValueError` for a bad one."""
    records = []
    # Not splitlines(): JSON strings may hold U+2028 and other separators raw.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                records.append(parse(json.loads(line)))
            except json.JSONDecodeError as error:
                cause = f"not JSON ({error.msg}); each line must be one whole object"
                raise PrefetchRagError(f"{path}, line {number}: {cause}") from error
            except (ValueError, RecursionError) as error:
                raise PrefetchRagError(f"{path}, line {number}: {error}") from error
    return records


def as_document(fields: Any) -> Document:
    if not isinstance(fields, dict) or not isinstance(fields.get("text"), str):
        raise ValueError('expected an object with a "text" string')
    text, id = unix_lines(well_formed(fields["text"])), fields.get("id")
    id = content_hash(text.strip()) if id in (None, "") else well_formed(str(id))
    return Document(id, well_formed(str(fields.get("title") or "")), text)
