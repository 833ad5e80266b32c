"""JSONL files are read line by line, and a record of `{id, title, text}` becomes a document."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import read_text, unix_lines
from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_NAMED_LINES = 20


def read_records(path: Path, parse: Callable[[Any], T]) -> list[T]:
    """Read a JSONL file. `parse` gets each line's value, and raises `ValueError` for a bad one."""
    records, faults = _read_lines(read_text(path), parse)
    if faults:
        raise PrefetchRagError(f"{path}, {faults[0]}")
    return records


def read_documents(path: Path, text: str, parse: Callable[[Any], Document]) -> list[Document]:
    """Read the text of a JSONL file. Bad lines are skipped, unless there are no others."""
    documents, faults = _read_lines(text, parse)
    if faults and not documents:
        raise PrefetchRagError(f"{path}, {faults[0]}")
    for fault in faults[:MAX_NAMED_LINES]:
        logger.warning("%s, %s; the line was skipped", path, fault)
    if len(faults) > MAX_NAMED_LINES:
        logger.warning("%s: %d more lines were skipped", path, len(faults) - MAX_NAMED_LINES)
    return documents


def _read_lines(text: str, parse: Callable[[Any], T]) -> tuple[list[T], list[str]]:
    records, faults = [], []
    # `splitlines` would also split at U+2028, which a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.strip().removeprefix("\ufeff"):
            try:
                records.append(parse(json.loads(line)))
            except json.JSONDecodeError as error:
                cause = f"not JSON ({error.msg}); each line must be one whole object"
                faults.append(f"line {number}: {cause}")
            except (ValueError, RecursionError) as error:
                faults.append(f"line {number}: {error}")
    return records, faults


def as_document(fields: Any) -> Document:
    if not isinstance(fields, dict) or not isinstance(fields.get("text"), str):
        raise ValueError('expected an object with a "text" string')
    text, id = unix_lines(well_formed(fields["text"])), fields.get("id")
    id = content_hash(text.strip()) if id in (None, "") else well_formed(str(id))
    return Document(id, well_formed(str(fields.get("title") or "")), text)
