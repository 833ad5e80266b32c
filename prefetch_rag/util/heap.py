"""This module hands freed memory back to the system."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """Release the freed memory that glibc keeps in small pieces, as after loading a model."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
