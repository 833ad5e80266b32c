"""The ledger lets `index` skip the parsing of files that have not changed.

It has one seal for each file: a hash of the file's bytes together with its passages. Whatever is
lost or half done in Chroma breaks the seal, so the ledger can never hide a change.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.util.files import write_atomically

FORMAT = 1
# Raise this when files are read or cut in a new way, so that they are read again.
READING = 4


def seal(digest: str, passages: Iterable[Passage]) -> str:
    content = sorted((each.chunk.id, each.title, each.chunk.text) for each in passages)
    return xxhash.xxh3_128_hexdigest(json.dumps([READING, digest, content]).encode())


def read_ledger(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (saved := json.loads(path.read_bytes()))["format"] == FORMAT:
            return dict(saved["files"])
    return {}


def write_ledger(path: Path, ledger: Mapping[str, str]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, "files": ledger}).encode())
