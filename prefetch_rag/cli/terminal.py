"""The commands print through this module, so that no document can control the terminal."""

import io
import logging
import os
import sys

from prefetch_rag.util.escapes import printable


def warn(message: str) -> None:
    print(printable(" ".join(message.split("\n"))), file=sys.stderr)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def _is_unsaid(record: logging.LogRecord) -> bool:
    """Say whether to log a report. The commands print their own, unless logging is set up."""
    return bool(logging.getLogger().handlers)


def escape_what_the_locale_lacks() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def quiet_libraries() -> None:
    """Keep stderr for our own lines. Download bars stay where someone is watching."""
    logging.lastResort = _Warnings(logging.WARNING)  # a library may quote a document
    logging.getLogger("prefetch_rag.engine.log").addFilter(_is_unsaid)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
