"""A chunk is named by its content, in such a way that the names alone find chunks in a prompt."""

import re
import threading
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from prefetch_rag.chunk import content_hash

# A chunk is anchored by the longest of these openings that it has. They are part of the format.
ANCHOR_WIDTHS = (32, 8)
MIN_CHARACTERS = min(ANCHOR_WIDTHS)
# In a run such as a rule of dashes, an anchor stands at every offset. Only its first are tried.
TRIED_IN_A_RUN = 4
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)
# The filter in front of an index has at least this many slots for each anchor.
_SLOTS_PER_ANCHOR = 32
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{8})-([0-9]+)")


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def anchors(text: str, *widths: int) -> list[np.ndarray]:
    """Return, for each width, a hash of that many characters at each offset of a text.

    The hash is the high half of `sum(character[n] * BASE ** (n + 1))`, modulo `2 ** 64`.
    """
    powers, inverses = _powers(max(len(text).bit_length(), 12))
    sums = np.zeros(len(text) + 1, np.uint64)
    np.cumsum(code_points(text) * powers[: len(text)], out=sums[1:])
    windows = (sums[width:] - sums[:-width] for width in widths)
    return [(each * inverses[: len(each)] >> np.uint64(32)).view(np.int64) for each in windows]


@lru_cache(maxsize=1)  # several indexes search each prompt, one after the other
def anchors_by_width(text: str) -> dict[int, np.ndarray]:
    return dict(zip(ANCHOR_WIDTHS, anchors(text, *ANCHOR_WIDTHS), strict=True))


@lru_cache(maxsize=8)
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `BASE ** (n + 1)` and `BASE ** -n` for each `n` that has so many bits."""
    powers, inverses = (np.full(2**bits, it, np.uint64).cumprod() for it in (_BASE, _INVERSE))
    return powers, inverses * np.uint64(_BASE)


class ChunkKey(NamedTuple):
    digest: str
    anchor: int
    length: int

    @classmethod
    def of(cls, text: str) -> Self:
        width = next((width for width in ANCHOR_WIDTHS if len(text) >= width), 0)
        anchor = int(anchors(text[:width], width)[0][0]) if width else 0
        return cls(content_hash(text), anchor, len(text))

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _NAME.fullmatch(name)
        return cls(match[1], int(match[2], 16), int(match[3])) if match else None

    @property
    def name(self) -> str:
        return f"{self.digest}-{self.anchor:08x}-{self.length}"


class KeyIndex:
    """This set of chunk keys finds its members in a text, in time that follows the text."""

    def __init__(self) -> None:
        self._digests: dict[int, dict[int, set[str]]] = {}
        self._filter = np.zeros(0, bool)
        """This marks the low bits of every anchor, so that most offsets need no look-up."""
        self._marked = 0
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._digests)

    def add(self, key: ChunkKey) -> None:
        if key.length < MIN_CHARACTERS:
            return
        with self._lock:
            is_new = key.anchor not in self._digests
            self._digests.setdefault(key.anchor, {}).setdefault(key.length, set()).add(key.digest)
            self._marked += is_new
            if self._marked * _SLOTS_PER_ANCHOR > len(self._filter):
                self._marked = len(self._digests)
                slots = max(2**16, self._marked * _SLOTS_PER_ANCHOR * 3 // 2)
                self._filter = np.zeros(2 ** slots.bit_length(), bool)
                self._filter[np.fromiter(self._digests, np.int64) % len(self._filter)] = True
            self._filter[key.anchor % len(self._filter)] = True

    def discard(self, key: ChunkKey) -> None:
        with self._lock:
            by_length = self._digests.get(key.anchor, {})
            by_length.get(key.length, set()).discard(key.digest)
            if not by_length.get(key.length):
                by_length.pop(key.length, None)
            if not by_length:
                self._digests.pop(key.anchor, None)

    def find(self, text: str, tried_in_a_run: int = TRIED_IN_A_RUN) -> set[tuple[int, ChunkKey]]:
        """Return the offsets at which members stand."""
        found: set[tuple[int, ChunkKey]] = set()
        if not self._digests:
            return found
        with self._lock:
            for width, hashes in anchors_by_width(text).items():
                runs: dict[int, tuple[int, int]] = {}
                starts = np.flatnonzero(self._filter[hashes & (len(self._filter) - 1)])
                for start, anchor in zip(starts.tolist(), hashes[starts].tolist(), strict=True):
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
