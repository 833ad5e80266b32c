"""This module decides whether stored KV saves time on a fast device, by rates measured once."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from prefetch_rag.model.backends.base import Rates
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.model_store import Entry

# Reuse must save this many steps, because decode-time repair adds some and exactness has a value.
MIN_STEPS_SAVED = 2
# Planning and placing cost the host about this much for each stored token.
HOST_TOKEN_S = 1e-6
# Threads share the memory bus, and the timed file was in the system's cache.
READING_MARGIN = 2
TOO_SHORT = "the chunks were computed in full, because on this device that takes hardly longer"
NOT_IN_MEMORY = "it was not in memory, and this device computes it sooner than its file is read"


def reuse_pays(rates: Rates, stored_tokens: int, share: float) -> bool:
    saved_s = stored_tokens * ((1 - share) * rates.row_s - HOST_TOKEN_S)
    return saved_s >= MIN_STEPS_SAVED * rates.step_s


@dataclass
class ReadingRate:
    """This is how long one thread takes to read and unpack a token of a model's entries."""

    token_s: float

    @classmethod
    def of(cls, read: Callable[[], Entry]) -> "ReadingRate":
        began = time.perf_counter()
        entry = read()
        return cls((time.perf_counter() - began) / len(entry.ids))

    def pays(self, rates: Rates, keys: list[ChunkKey], threads: int) -> bool:
        """Say whether these entries are read sooner than their tokens are computed."""
        at_once = len(keys) / math.ceil(len(keys) / threads)
        return READING_MARGIN * self.token_s / at_once < rates.row_s
