"""Showing, verifying and pruning a store, without loading any model."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from prefetch_rag.files import TEMPORARY_PREFIX
from prefetch_rag.progress import progress
from prefetch_rag.store.sealed import LaterFormatError, MissError, checksum, read_sealed
from prefetch_rag.store.shelf import ABOUT, DRIFT, read_calibration
from prefetch_rag.store.space import KINDS, stored_files

# A half-written file that is older than this belongs to no living process.
ABANDONED_S = 3600


class ShelfSummary(BaseModel):
    name: str
    model: str
    chunks: int
    prefixes: int
    bytes: int


class Problem(BaseModel):
    path: Path
    reason: str
    is_waste: bool = True
    """No version of this package can use the file."""


def summarise(shelf: Path) -> ShelfSummary:
    model = "unknown"
    with suppress(OSError, ValueError, KeyError, TypeError):
        model = str(json.loads((shelf / ABOUT).read_bytes())["model"])
    chunks, prefixes = (stored_files(shelf, kind) for kind in KINDS)
    size = sum(file.size for file in chunks + prefixes)
    return ShelfSummary(
        name=shelf.name, model=model, chunks=len(chunks), prefixes=len(prefixes), bytes=size
    )


def verify(shelf: Path) -> Iterator[Problem]:
    calibration = None
    try:
        calibration = checksum(read_calibration(shelf / DRIFT, shelf.name))
    except MissError as miss:
        # Its entries are kept: the next build may restore the very same calibration.
        if (shelf / DRIFT).exists():
            yield _problem(shelf / DRIFT, miss)
        elif stored_files(shelf, "chunks"):
            yield Problem(path=shelf, reason="its calibration is missing", is_waste=False)
    paths = [file.path for kind in KINDS for file in stored_files(shelf, kind)]
    with progress("Verifying", len(paths)) as advance:
        for path in paths:
            try:
                _check(path, shelf, calibration)
            except MissError as miss:
                if path.exists():
                    yield _problem(path, miss)
            advance()


def _check(path: Path, shelf: Path, calibration: str | None) -> None:
    facts = read_sealed(path).facts
    if (facts.get("shelf"), facts.get("key")) != (shelf.name, path.stem):
        raise MissError("its file holds another model's or another chunk's KV")
    if calibration and facts.get("calibration", calibration) != calibration:
        raise MissError("it was built with another calibration")


def _problem(path: Path, miss: MissError) -> Problem:
    is_kept = isinstance(miss, LaterFormatError) or isinstance(miss.__cause__, OSError)
    return Problem(path=path, reason=str(miss), is_waste=not is_kept)


def abandoned_files(folder: Path) -> list[Path]:
    found = []
    for path in folder.rglob(f"{TEMPORARY_PREFIX}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_S:
                found.append(path)
    return found
