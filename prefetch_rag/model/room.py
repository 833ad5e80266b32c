"""A room is one call's place in the KV budget, with the path that can serve it."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.scheduling.budget import Reservation

# transformers trims a sliding window's KV only between steps, so a long prompt is read in parts.
WINDOWED_STEP_ROWS = 512


@dataclass(frozen=True)
class Room:
    runtime: Runtime
    reservation: Reservation
    prompt_tokens: int
    max_new_tokens: int
    why_plain: str | None
    """This says why the call takes the plain path, if it does."""

    def sequence(self) -> AbstractContextManager[TunedSequence | PlainSequence]:
        """Lend the call its sequence. The reservation must have been granted."""
        length = self.prompt_tokens + self.max_new_tokens
        if not self.why_plain:
            return self.runtime.tuned_sequence(length)
        step_rows = None if self.runtime.why_plain(length) else WINDOWED_STEP_ROWS
        return self.runtime.plain_sequence(self.why_plain, step_rows)

    def grow(self, prompt_tokens: int) -> bool:
        """Make room for chunks that join, or return False. A call never changes its path."""
        runtime, length = self.runtime, prompt_tokens + self.max_new_tokens
        if length > runtime.window or (runtime.why_plain(length) and not self.why_plain):
            return False
        size = runtime.kv_bytes(length, is_plain=bool(self.why_plain))
        runtime.scheduler.budget.resize(self.reservation, size)
        return True


def longest_answer(runtime: Runtime, prompt_tokens: int, cap_mb: float | None) -> int:
    """Return the most new tokens that both the window and `room_for` leave room for."""

    def size(new_tokens: int) -> int:
        length = prompt_tokens + new_tokens
        paths = (True, bool(runtime.why_plain(length)))
        return min(runtime.kv_bytes(length, is_plain=each) for each in paths)

    within_window = range(1, runtime.window - prompt_tokens + 1)
    return bisect_right(within_window, (cap_mb or runtime.kv_cap_mb) * 2**20, key=size)


@contextmanager
def room_for(
    runtime: Runtime, prompt_tokens: int, max_new_tokens: int, cap_mb: float | None
) -> Iterator[Room]:
    """Queue for room under `cap_mb`, or under the runtime's own cap if that is None.

    Repair and prefix caching need every position of every layer. If those do not fit, but the
    sliding windows alone do, the call takes the plain path, which keeps only the windows.
    """
    cap_mb, length = cap_mb or runtime.kv_cap_mb, prompt_tokens + max_new_tokens
    size = runtime.kv_bytes(length, is_plain=bool(why_plain := runtime.why_plain(length)))
    if size > cap_mb * 2**20 and (windowed := runtime.kv_bytes(length, is_plain=True)) < size:
        why_plain = (
            f"this call ran on the plain path, which keeps only its sliding windows: all of its "
            f"KV would take {size / 2**20:,.1f} MB, more than working_kv_mb={cap_mb:g}"
        )
        size = windowed
    with runtime.scheduler.budget.reserve(size, cap_mb) as reservation:
        yield Room(runtime, reservation, prompt_tokens, max_new_tokens, why_plain)
