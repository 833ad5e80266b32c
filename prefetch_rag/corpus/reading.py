"""Users' files as documents: text, Markdown, and JSONL of `{id, title, text}`."""

import codecs
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import from_bytes

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.errors import PrefetchRagError

T = TypeVar("T")

TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}
RECORD_SUFFIXES = {".jsonl", ".ndjson"}
MAX_FILE_BYTES = 512 * 2**20
# UTF-32's marks come first: the little-endian one begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What editors still save without a mark. Rarer code pages would only win by accident.
_GUESSED = [
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5", "euc_jp", "utf_16_le", "utf_16_be"),
]


@dataclass(frozen=True)
class Document:
    id: str
    title: str
    text: str


def list_files(paths: Iterable[Path], leave_out: list[Path]) -> list[Path]:
    """The named files, and the visible ones in the named folders, each once."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise PrefetchRagError(f"{path} does not exist")
        if not path.is_dir():
            found.append(path)
            continue
        for file in sorted(path.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            is_left_out = any(map(file.resolve().is_relative_to, leave_out))
            if file.is_file() and not is_hidden and not is_left_out:
                found.append(file)
    return list({file.resolve(): file for file in found}.values())


def is_readable_kind(path: Path) -> bool:
    return path.suffix.lower() in {"", *TEXT_SUFFIXES, *RECORD_SUFFIXES}


def read_file(path: Path) -> list[Document]:
    suffix = path.suffix.lower()
    if not is_readable_kind(path):
        raise PrefetchRagError(f"{path}: only text, Markdown and JSONL are read, not {suffix}")
    if suffix in RECORD_SUFFIXES:
        return read_records(path, _record)
    return [Document(well_formed(path.resolve().as_posix()), "", read_text(path))]


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PrefetchRagError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MB; split it")
        text = _decode(path.read_bytes())
    except OSError as error:
        raise PrefetchRagError(f"{path}: {error.strerror}") from error
    if text is None or "\0" in text:
        raise PrefetchRagError(f"{path}: not a text file")
    return _unix_lines(text)


def _decode(data: bytes) -> str | None:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        if "\0" not in (text := data.decode(encoding)):
            return text
    except UnicodeDecodeError:
        pass
    guesses = from_bytes(data, cp_isolation=_GUESSED)
    best = guesses.best()
    if best is None:
        return None
    # A few accents fit many code pages equally; the Western one is by far the likeliest.
    western = (g for g in guesses if "cp1252" in g.could_be_from_charset and g.chaos <= best.chaos)
    return str(next(western, best))


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def _record(fields: Any) -> Document:
    if not isinstance(fields, dict) or not isinstance(fields.get("text"), str):
        raise ValueError('expected an object with a "text" string')
    text, id = _unix_lines(well_formed(fields["text"])), fields.get("id")
    id = content_hash(text.strip()) if id in (None, "") else well_formed(str(id))
    return Document(id, well_formed(str(fields.get("title") or "")), text)
