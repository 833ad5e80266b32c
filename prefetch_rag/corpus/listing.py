"""These functions list the files in a folder, and give each its name in an index."""

import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path


def as_text(path: Path) -> str:
    """Return a path as text. Bytes that are not UTF-8 are escaped, so that names stay distinct."""
    return os.fsencode(path.as_posix()).decode("utf-8", "backslashreplace")


def as_path(source: str) -> Path:
    """Undo `as_text`."""
    return Path(re.sub(r"\\x([89a-f][0-9a-f])", lambda it: chr(0xDC00 + int(it[1], 16)), source))


def source_of(path: Path) -> str:
    """Return an index's name for a file. A link keeps its own, so that deleting it is noticed."""
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return as_text(whole)


def is_under(source: str, roots: Container[str]) -> bool:
    return source in roots or any(each.as_posix() in roots for each in Path(source).parents)


def files_in(
    folder: Path,
    leave_out: set[Path],
    on_error: Callable[[OSError], None],
    on_outward_link: Callable[[str], None],
) -> Iterator[tuple[Path, str]]:
    """Yield each visible file once, with its source. Links that leave the folder are skipped."""
    root, seen = folder.resolve(), set[Path]()
    waiting = [(folder, root)]
    links: list[tuple[Path, Path]] = []
    while waiting or links:
        # Links come last, so that a file that has a name of its own is known by it.
        path, real = waiting.pop() if waiting else links.pop(0)
        source = as_text(root / path.relative_to(folder))
        if not real.is_relative_to(root):
            on_outward_link(source)
        elif real not in seen and not _is_left_out(real, root, leave_out):
            seen.add(real)
            try:
                names = sorted(_visible_in(path), reverse=True) if path.is_dir() else None
            except OSError as error:
                on_error(error)
                continue
            if names is None:
                yield path, source
            for name in names or ():
                target = Path(os.path.realpath(real / name))  # `resolve` raises on a loop of links
                (waiting if target == real / name else links).append((path / name, target))


def _is_left_out(real: Path, root: Path, leave_out: set[Path]) -> bool:
    return any(it in leave_out and it.is_relative_to(root) for it in (real, *real.parents))


def _visible_in(folder: Path) -> Iterator[str]:
    """List a folder without hidden files, and without the `~$` file of an open Word document."""
    with os.scandir(folder) as entries:
        names = (each.name for each in entries)
        yield from (it for it in names if not it.startswith((".", "~$")) and it != "__MACOSX")


def is_gone(source: str) -> bool:
    """Say whether a file no longer exists. One that merely cannot be seen is not gone."""
    try:
        as_path(source).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def empty_folder_above(source: str) -> str | None:
    """Return the nearest existing folder above a missing file, if nothing visible is in it."""
    nearest = next((it for it in as_path(source).parents if it.is_dir()), None)
    return as_text(nearest) if nearest and not any(_visible_in(nearest)) else None
