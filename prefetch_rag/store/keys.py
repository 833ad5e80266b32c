"""Content names for chunks, made so that the names alone find the chunks in a prompt."""

import re
import threading
from collections import defaultdict
from typing import NamedTuple, Self

import numpy as np

from prefetch_rag.chunk import content_hash

# A chunk is anchored by the longest of these openings that it has. Part of the stored format.
ANCHOR_WIDTHS = (32, 8)
MIN_CHARACTERS = min(ANCHOR_WIDTHS)
# In a run such as a rule of dashes, an anchor stands at every offset. Only its first are tried.
TRIED_IN_A_RUN = 4
_WEIGHTS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 2**64) for n in range(32)], dtype=np.uint64)
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{8})-([0-9]+)")


def _anchors(text: str, width: int) -> list[int]:
    """A hash of the `width` characters at each offset."""
    if len(text) < width:
        return []
    characters = np.frombuffer(text.encode("utf-32-le"), dtype="<u4").astype(np.uint64)
    anchors: list[int] = (np.correlate(characters, _WEIGHTS[:width]) >> np.uint64(32)).tolist()
    return anchors


class ChunkKey(NamedTuple):
    digest: str
    anchor: int
    length: int

    @classmethod
    def of(cls, text: str) -> Self:
        width = next((width for width in ANCHOR_WIDTHS if len(text) >= width), 0)
        return cls(content_hash(text), _anchors(text[:width], width)[0] if width else 0, len(text))

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _NAME.fullmatch(name)
        return cls(match[1], int(match[2], 16), int(match[3])) if match else None

    @property
    def name(self) -> str:
        return f"{self.digest}-{self.anchor:08x}-{self.length}"


class KeyIndex:
    """A set of chunk keys that finds its members in a text, in time that follows the text."""

    def __init__(self) -> None:
        self._digests: defaultdict[int, dict[int, set[str]]] = defaultdict(dict)
        self._lock = threading.Lock()

    def add(self, key: ChunkKey) -> None:
        if key.length >= MIN_CHARACTERS:
            with self._lock:
                self._digests[key.anchor].setdefault(key.length, set()).add(key.digest)

    def discard(self, key: ChunkKey) -> None:
        with self._lock:
            by_length = self._digests[key.anchor]
            by_length.get(key.length, set()).discard(key.digest)
            if not by_length.get(key.length):
                by_length.pop(key.length, None)
            if not by_length:
                del self._digests[key.anchor]

    def find(self, text: str, tried_in_a_run: int = TRIED_IN_A_RUN) -> set[tuple[int, ChunkKey]]:
        """The offsets at which members stand."""
        found = set()
        with self._lock:
            for width in ANCHOR_WIDTHS:
                runs: dict[int, tuple[int, int]] = {}
                for start, anchor in enumerate(_anchors(text, width)):
                    if anchor not in self._digests:
                        continue
                    last, count = runs.get(anchor, (0, 0))
                    count = count + 1 if start - last < width else 1
                    runs[anchor] = start, count
                    if count > tried_in_a_run:
                        continue
                    for length, digests in self._digests[anchor].items():
                        if (digest := content_hash(text[start : start + length])) in digests:
                            found.add((start, ChunkKey(digest, anchor, length)))
        return found
