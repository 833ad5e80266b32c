"""A benchmark's answers are kept in a file as they are measured, so that a run can resume."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from benchmarks.data import read_rows

Row = dict[str, Any]


class Ledger:
    """A ledger has one line of JSON for each key. The first gives the settings of the others."""

    def __init__(self, path: Path, **settings: Any) -> None:
        self._path = path
        self._rows = {row["key"]: row for row in read_rows(path)} if path.exists() else {}
        saved = self.get("settings", lambda: settings)
        if other := {
            name: saved.get(name) for name, it in settings.items() if saved.get(name) != it
        }:
            raise typer.BadParameter(f"{path} was measured with {other}: name another file")

    def get(self, key: str, measure: Callable[[], Row]) -> Row:
        """Return the saved row, or measure and save it."""
        if key not in self._rows:
            self._rows[key] = {"key": key} | measure()
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self._rows[key]) + "\n")
        return self._rows[key]
