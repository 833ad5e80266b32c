"""This module finds the GGUF file that the user named, without loading the `gguf` library."""

import os
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from prefetch_rag.errors import PrefetchRagError, describe


def find_gguf(model: Any, gguf_file: str | None = None) -> Path | None:
    """Return the file's path on this machine, or None if `model` names no GGUF file.

    Any file counts, because Ollama's blobs have no suffix. A file in a hub repository is named by
    `gguf_file`, or as `owner/repository/file.gguf`.
    """
    if not isinstance(model, str | os.PathLike):
        if gguf_file:
            raise PrefetchRagError("with gguf_file=, model must name a hub repository or a folder")
        return None
    name = os.fspath(model)
    if not gguf_file:
        if os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113
            return Path(path)
        if not name.lower().endswith(".gguf") or Path(name).is_dir():
            return None
        *repository, gguf_file = name.split("/", 2)
        if len(repository) < 2 or Path(repository[0]).is_dir() or repository[0] == "~":
            raise PrefetchRagError(f"cannot load {name!r}: there is no such file")
        name = "/".join(repository)
    try:
        return Path(str(cached_file(name, gguf_file)))
    except (OSError, ValueError) as error:
        cause = describe(error)
        raise PrefetchRagError(f"cannot load {gguf_file!r} from {name!r}: {cause}") from error
