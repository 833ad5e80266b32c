"""JSON files. Each object of a list is a document; anything else is one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.files import MAX_MARKUP_MB, read_text, unix_lines
from prefetch_rag.corpus.records import as_document, read_documents
from prefetch_rag.errors import PrefetchRagError

# It stands before each value below it.
PATH_CHARACTERS = 200


def read_json(path: Path, name: str) -> list[Document]:
    try:
        # Numbers stay as they were written.
        tree = json.loads(read_text(path, MAX_MARKUP_MB), parse_float=str, parse_int=str)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSONL often goes by this name
            return read_documents(path)
        raise PrefetchRagError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from error
    if isinstance(tree, list) and all(isinstance(each, dict) for each in tree):
        return [_document(each, name) for each in tree]
    return [Document(name, "", _text(tree))]


def _document(fields: dict[str, Any], name: str) -> Document:
    if isinstance(fields.get("text"), str) and fields.keys() <= {"id", "title", "text"}:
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
