"""These functions summarise a store and find its unusable files, without loading any model."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from prefetch_rag.store.model_store import ABOUT, QUICK_FIT, read_calibration
from prefetch_rag.store.quota import KINDS, stored_files
from prefetch_rag.store.tensor_file import LaterFormatError, MissError, checksum, read_tensor_file
from prefetch_rag.store.transforms import Transforms
from prefetch_rag.util.files import TEMPORARY_PREFIX
from prefetch_rag.util.progress import progress

# A half-written file that is older than this belongs to no living process.
ABANDONED_S = 3600


class ModelSummary(BaseModel):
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


def summarise(folder: Path) -> ModelSummary:
    model = "unknown"
    with suppress(OSError, ValueError, KeyError, TypeError):
        model = str(json.loads((folder / ABOUT).read_bytes())["model"])
    chunks, prefixes = (stored_files(folder, kind) for kind in KINDS)
    size = sum(file.size for file in chunks + prefixes)
    return ModelSummary(
        name=folder.name, model=model, chunks=len(chunks), prefixes=len(prefixes), bytes=size
    )


def verify(folder: Path) -> Iterator[Problem]:
    calibration = None
    try:
        calibration = checksum(read_calibration(folder / QUICK_FIT, folder.name))
    except MissError as miss:
        # Its entries are kept: the next build may restore the very same calibration.
        if (folder / QUICK_FIT).exists():
            yield _problem(folder / QUICK_FIT, miss)
        elif stored_files(folder, "chunks"):
            yield Problem(path=folder, reason="its calibration is missing", is_waste=False)
    paths = [file.path for kind in KINDS for file in stored_files(folder, kind)]
    used: set[str | None] = set()
    with progress("Verifying", len(paths)) as advance:
        for path in paths:
            try:
                used.add(_checked(path, folder, calibration).get("transform"))
            except MissError as miss:
                if path.exists():
                    yield _problem(path, miss)
            advance()
    transforms = Transforms(folder)
    for name in sorted(filter(None, used)):
        try:
            transforms.read(name)
        except MissError:  # the next build may restore this too
            reason = "entries need this transform, and it is missing or damaged"
            yield Problem(path=transforms.path(name), reason=reason, is_waste=False)


def _checked(path: Path, folder: Path, calibration: str | None) -> dict[str, str]:
    metadata = read_tensor_file(path).metadata
    if (metadata.get("shelf"), metadata.get("key")) != (folder.name, path.stem):
        raise MissError("its file holds another model's or another chunk's KV")
    if calibration and metadata.get("calibration", calibration) != calibration:
        raise MissError("it was built with another calibration")
    return metadata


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
