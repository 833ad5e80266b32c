"""Models are calibrated on these sample topics, which a language model wrote."""

import json
from importlib.resources import files
from typing import Any


def sample_topics() -> list[dict[str, Any]]:
    """Return the English topics, each with its `questions` and `passages`."""
    return _read("topics")


def foreign_topics() -> list[dict[str, Any]]:
    """Return the topics that are in other languages than English."""
    return _read("foreign_topics")


def _read(kind: str) -> list[dict[str, Any]]:
    text = (files(__package__) / "samples.json").read_text(encoding="utf-8")
    topics: list[dict[str, Any]] = json.loads(text)[kind]
    return topics
