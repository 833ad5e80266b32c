"""The files that some paths name."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path


def as_text(path: Path) -> str:
    """A name that is not UTF-8 gets escapes, which keep it apart from others."""
    return os.fsencode(path.as_posix()).decode("utf-8", "backslashreplace")


def source_of(path: Path) -> str:
    """An index's name for a file. A link keeps its own, so that deleting the link is noticed."""
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return as_text(whole)


def files_in(
    folder: Path, leave_out: set[Path], on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, str]]:
    """The visible ones, each with its source."""
    seen, root = set(leave_out), source_of(folder).rstrip("/")
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_visible, folders))
        for name in sorted(filter(_is_visible, names)):
            if real / name not in leave_out:
                path = Path(parent, name)
                yield path, f"{root}/{as_text(path.relative_to(folder))}"


def _is_visible(name: str) -> bool:
    """Word keeps a `~$` file beside each open document."""
    return not name.startswith((".", "~$")) and name != "__MACOSX"


def is_gone(source: str) -> bool:
    """A file that only cannot be seen is not."""
    try:
        Path(
            re.sub(r"\\x([89a-f][0-9a-f])", lambda it: chr(0xDC00 + int(it[1], 16)), source)
        ).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
