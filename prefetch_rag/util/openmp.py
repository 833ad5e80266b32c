"""This module keeps the process to one team of OpenMP threads.

GNU OpenMP gives each thread that has run torch a team of its own. Once the teams together
outnumber the cores, idle or not, they all sleep between operations instead of spinning, and a
model step takes about a third longer.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache

_SOFT_PAUSE = 1


def release_openmp_threads() -> None:
    """End the calling thread's idle team. Its next parallel operation starts a new one."""
    if pause := _find_pause():
        pause(_SOFT_PAUSE)


def has_lasting_threads(library: str) -> bool:
    """Say whether a loaded library runs on a GNU OpenMP whose teams we cannot end."""
    return hasattr(ctypes.CDLL(library), "GOMP_parallel") and not _find_pause()


@cache
def _find_pause() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # other OpenMP libraries share one pool anyway
        return None
