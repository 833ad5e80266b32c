"""A file's bytes as text, however it was saved."""

import codecs
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from charset_normalizer import from_bytes

from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)

MAX_FILE_MB = 512
# Some exports leave a few. A larger share means UTF-16, or no text at all.
STRAY_NULS = 0.05
# Text in an Asian code page also holds sequences that pass for UTF-8, but fewer than faults.
MOSTLY_SOUND = 2.5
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


def read_bytes(path: Path, max_mb: int = MAX_FILE_MB) -> bytes:
    try:
        if path.exists() and not path.is_file():  # a pipe or a device may never end
            raise PrefetchRagError(f"{path}: not a regular file")
        if path.stat().st_size > max_mb * 2**20:
            raise PrefetchRagError(f"{path}: larger than {max_mb} MB; split it")
        return path.read_bytes()
    except OSError as error:
        raise PrefetchRagError(f"{path}: {error.strerror}") from error


def read_text(
    path: Path,
    max_mb: int = MAX_FILE_MB,
    declared: Callable[[bytes], str | None] = lambda _: None,
) -> str:
    """`declared` finds the encoding that a file names. It counts unless the file is Unicode."""
    data = read_bytes(path, max_mb)
    if (text := _decode(data, declared(data))) is None or "\0" in text:
        raise PrefetchRagError(f"{path}: not a text file")
    if faults := text.count("\ufffd"):
        logger.warning("%s: %d characters are damaged", path, faults)
    return unix_lines(text)


def _decode(data: bytes, declared: str | None) -> str | None:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    for each in filter(None, (encoding, declared)):
        with suppress(UnicodeError, LookupError):
            if (text := data.decode(each)).count("\0") <= STRAY_NULS * len(text):
                return text.replace("\0", "")
    # A byte that was pasted in, or a character that was cut short, must not spoil the rest.
    mended = data.decode(encoding, "replace")
    faults, ascii = mended.count("\ufffd"), len(mended.encode("ascii", "ignore"))
    is_marked = encoding != "utf-8-sig" or data.startswith(codecs.BOM_UTF8)
    if "\0" not in mended and (is_marked or len(mended) - ascii > MOSTLY_SOUND * faults):
        return mended
    guesses = from_bytes(data, cp_isolation=_GUESSED)
    best = guesses.best()
    if best is None:
        return None
    # A few accents fit many code pages equally; the Western one is by far the likeliest.
    western = (g for g in guesses if "cp1252" in g.could_be_from_charset and g.chaos <= best.chaos)
    return str(next(western, best))


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
