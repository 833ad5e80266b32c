"""These rewrites take from a chunk the signs that an encyclopaedia has and other texts lack."""

from collections.abc import Callable
from typing import Literal

from prefetch_rag.util.words import sentences

Rewrite = Literal["as it is", "lower case", "starts midway"]


def _starting_midway(text: str) -> str:
    """Move the first half of the sentences to the end, so that the subject no longer opens it."""
    own = sentences(text)
    return " ".join(own[len(own) // 2 :] + own[: len(own) // 2])


REWRITES: dict[Rewrite, Callable[[str], str]] = {
    "as it is": str,
    "lower case": str.lower,
    "starts midway": _starting_midway,
}
