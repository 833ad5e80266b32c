"""These functions read a file's bytes, or its text in whatever encoding it has."""

import logging
import re
from pathlib import Path

import chardet
from chardet import EncodingEra

from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)

MAX_FILE_MB = 512
# A parsed tree takes tens of times the memory of its markup.
MAX_MARKUP_MB = 64
MAX_CELLS = 5_000_000
_TERMINAL_CODES = (
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|\x1b[]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)"  # titles, links and other strings
    r"|\x1b[ -/]*[0-~]"  # every other escape sequence
    r"|[ -~]?\x08|[\x07\x0e\x0f\x1a]"  # backspaces, bells, shifts and an end of file
)


class NotTextError(PrefetchRagError):
    pass


def read_bytes(path: Path, max_mb: int = MAX_FILE_MB) -> bytes:
    try:
        if path.exists() and not path.is_file():  # A pipe or a device may never end.
            raise PrefetchRagError(f"{path}: not a regular file")
        if path.stat().st_size > max_mb * 2**20:
            raise PrefetchRagError(f"{path}: larger than {max_mb} MB; split it")
        return path.read_bytes()
    except OSError as error:
        raise PrefetchRagError(f"{path}: {error.strerror}") from error


def read_text(
    path: Path, max_mb: int = MAX_FILE_MB, encodings: EncodingEra = EncodingEra.MODERN_WEB
) -> str:
    """Decode a file. Rare code pages are left out by default, as they mostly win by accident."""
    data = read_bytes(path, max_mb)
    # A terminal's codes would make it look binary, but UTF-16 and ISO 2022 need such bytes.
    is_encoding = b"\0" in data or b"\x1b$" in data
    plain = data if is_encoding else re.sub(_TERMINAL_CODES.encode(), b"", data)
    found = chardet.detect(
        plain, encoding_era=encodings, max_bytes=max_mb * 2**20, prefer_superset=True
    )
    if not (encoding := found["encoding"]):
        raise NotTextError(f"{path}: not a text file")
    text = data.decode(encoding, "replace").replace("\0", "")
    if found["confidence"] < chardet.MINIMUM_THRESHOLD and not text.isascii():
        logger.warning("%s: read as %s; if that is wrong, save it as UTF-8", path, encoding)
    if faults := text.count("\ufffd"):
        logger.warning("%s: %d characters are damaged", path, faults)
    return unix_lines(without_terminal_codes(text))


def without_terminal_codes(text: str) -> str:
    return re.sub(_TERMINAL_CODES, "", text)


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
