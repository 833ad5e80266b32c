"""An embedded Chroma leaves deleted text in its files, so this module erases it."""

import sqlite3
import struct
from contextlib import closing
from pathlib import Path

_FULL_TEXT = "embedding_fulltext_search"
# A graph's header has its version, two numbers, its count of vectors, and the bytes of each.
_HEADER, _VERSION = struct.Struct("<I16xQQ"), 1


def erase_deleted(folder: Path) -> None:
    """Clear every place that Chroma no longer uses. This process must have closed it."""
    with closing(sqlite3.connect(folder / "chroma.sqlite3", isolation_level=None)) as database:
        # The full-text index keeps each trigram of a deleted text, with its position.
        database.execute(f"INSERT INTO {_FULL_TEXT}({_FULL_TEXT}) VALUES ('rebuild')")
        database.execute("VACUUM")
    # Chroma fills a graph's spare slots with whatever its memory held, which can be a document.
    for header in folder.glob("*/header.bin"):
        version, count, size = _HEADER.unpack_from(header.read_bytes())
        if version == _VERSION:
            _zero_from(header.with_name("data_level0.bin"), count * size)
            _zero_from(header.with_name("length.bin"), count * struct.calcsize("f"))


def _zero_from(path: Path, start: int) -> None:
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(max(0, path.stat().st_size - start)))
