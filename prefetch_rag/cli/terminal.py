"""Writing to a terminal that documents must not be able to control."""

import io
import os
import sys

from prefetch_rag.escapes import printable


def warn(message: str) -> None:
    print(printable(" ".join(message.split("\n"))), file=sys.stderr)


def escape_what_the_locale_lacks() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def quiet_libraries() -> None:
    """Keep stderr for our own lines. Download bars stay where someone is watching."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
