"""In JSON and JSONL, each object of a list or a line is a document. Any other file is just one."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import MAX_MARKUP_MB, read_text, unix_lines
from prefetch_rag.corpus.records import as_document, read_documents
from prefetch_rag.errors import PrefetchRagError

# A path is repeated before each value below it, so it is cut to this length.
PATH_CHARACTERS = 200
_RECORD = {"id", "title", "text"}


def read_json(path: Path, name: str) -> list[Document]:
    text = read_text(path, MAX_MARKUP_MB)
    try:
        # Numbers stay as they were written.
        tree = json.loads(text, parse_float=str, parse_int=str)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSONL often goes by this name.
            return _read_lines(path, text, name)
        raise PrefetchRagError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from error
    if isinstance(tree, list) and all(isinstance(each, dict) for each in tree):
        return [_document(each, name) for each in tree]
    return [Document(name, "", _text(tree))]


def read_json_lines(path: Path, name: str) -> list[Document]:
    if re.match(r"\s*\[\s*\{", text := read_text(path)):  # A JSON list was given this name.
        return read_json(path, name)
    return _read_lines(path, text, name)


def _read_lines(path: Path, text: str, name: str) -> list[Document]:
    """Read records of `{id, title, text}`. If no line is one, read every field of each object."""
    if text.startswith("{\n"):  # Each object is indented over several lines, as jq writes them.
        text = re.sub(r"\n(?!\{)", " ", text)
    text = re.sub(r"(?m)(?<=\}),[ \t]*$", "", text)  # The lines were cut out of a list.

    def read_object(fields: Any) -> Document:
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        return _document(fields, name)

    has_records = any(map(_is_record, text.split("\n")))
    return read_documents(path, text, as_document if has_records else read_object)


def _is_record(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line.lstrip("\ufeff")), dict) and "text" in fields:
            return isinstance(fields["text"], str) or fields.keys() <= _RECORD
    return False


def _document(fields: dict[str, Any], name: str) -> Document:
    if isinstance(fields.get("text"), str) and fields.keys() <= _RECORD:
        return as_document(fields)
    return Document(f"{name}#{content_hash(text := _text(fields))[:16]}", "", text)


def _text(tree: Any) -> str:
    return unix_lines(well_formed("\n".join(_lines(tree, ""))))


def _lines(tree: Any, path: str) -> Iterator[str]:
    if isinstance(tree, dict | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree, start=1):
            yield from _lines(branch, f"{path[-PATH_CHARACTERS:]}.{key}" if path else str(key))
    elif tree not in (None, ""):
        value = tree if isinstance(tree, str) else json.dumps(tree)
        yield f"{path}: {value}" if path else value
