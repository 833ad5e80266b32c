"""A Jupyter notebook is read as Markdown, with each cell's code and the text of its outputs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefetch_rag.corpus.files import read_text, without_terminal_codes

_INLINE_FILE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")


def read_notebook(path: Path) -> tuple[str, str]:
    parts = (part for cell in json.loads(read_text(path))["cells"] for part in _parts(cell))
    text = "\n\n".join(filter(None, (part.strip("\n") for part in parts)))
    return "", _INLINE_FILE.sub("", without_terminal_codes(text))


def _parts(cell: Any) -> Iterator[str]:
    if source := "".join(cell["source"]).strip("\n"):
        yield f"```\n{source}\n```" if cell["cell_type"] == "code" else source
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        yield "".join(output.get("text") or data.get("text/markdown") or data.get("text/plain", ""))
        if "ename" in output:
            yield f"{output['ename']}: {output['evalue']}"
