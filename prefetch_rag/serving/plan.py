"""A plan is all that a replica needs to know. Making one does not import torch."""

from pathlib import Path
from typing import NamedTuple

from prefetch_rag.config import Settings
from prefetch_rag.corpus.manifest import Manifest


class Plan(NamedTuple):
    folder: Path
    manifest: Manifest
    settings: Settings
    top_k: int
    prompt: str | None
