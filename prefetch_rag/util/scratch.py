"""The working files of `train` hold a copy of the corpus, so `forget` must reach them."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from prefetch_rag.util.files import cache_dir

LOCK = ".training"


def training_folder() -> Path:
    return cache_dir() / "training"


def delete_stopped_training() -> None:
    """Delete the files of every run that is not going on now."""
    for work in training_folder().glob("*"):
        with suppress(Timeout), FileLock(work / LOCK, timeout=0):
            empty(work)


def empty(work: Path) -> None:
    """Delete a run's files. The caller holds its lock."""
    for each in work.iterdir():
        if each.is_dir():
            shutil.rmtree(each)
