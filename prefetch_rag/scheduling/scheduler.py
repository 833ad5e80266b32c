"""The scheduler chooses each step's rows, by continuous batching with chunked prefill."""

from prefetch_rag.scheduling.budget import KVBudget
from prefetch_rag.scheduling.events import Compute, Rows

MAX_STEP_ROWS = 512
# A token with its draft and its repairs is no more than this, and is never split.
DECODE_ROWS = 64


class Scheduler:
    """This shares each step among the waiting requests. Only the model's thread may use it."""

    def __init__(self, is_cpu: bool) -> None:
        self.budget = KVBudget()
        self.step_rows = MAX_STEP_ROWS
        """An accelerator reads this many rows in a step while no other request is running."""
        self._is_cpu = is_cpu

    def schedule(self, waiting: list[Compute]) -> list[tuple[Compute, Rows]]:
        """Choose the rows of the next step. In `waiting`, the oldest request stands first."""
        counts = share_rows([len(each.rows.tokens) for each in waiting], self._prefill_rows())
        pairs = zip(waiting, counts, strict=True)
        return [(each, each.rows.head(count)) for each, count in pairs if count]

    def _prefill_rows(self) -> int:
        """Return how many rows the prefills may take in one step.

        There is a limit because everyone waits for a step: those who share it, and the next
        request to arrive.
        """
        if not self._is_cpu:
            return MAX_STEP_ROWS if self.budget.running > 1 else self.step_rows
        return DECODE_ROWS if self.budget.running > 1 else MAX_STEP_ROWS // 2


def share_rows(wanted: list[int], prefill_rows: int) -> list[int]:
    """Return how many of the rows that it wants each request gets.

    Decoding comes first. Prefills split `prefill_rows`: half goes to the oldest, so that none
    starves, and the rest to the shortest, which has its first token soonest.
    """
    counts, free = [0] * len(wanted), MAX_STEP_ROWS
    for request, rows in enumerate(wanted):
        if rows <= min(DECODE_ROWS, free):
            counts[request], free = rows, free - rows
    prefills = [request for request, rows in enumerate(wanted) if rows > DECODE_ROWS]
    if not prefills:
        return counts
    oldest = prefills[0]
    if len(prefills) == 1:
        # The parts are even, so that the last is never a small step that reads all weights again.
        counts[oldest] = wanted[oldest] // -(-wanted[oldest] // prefill_rows)
        return counts
    counts[oldest] = min(wanted[oldest], prefill_rows // 2)
    free = prefill_rows - counts[oldest]
    for request in sorted(prefills, key=wanted.__getitem__):
        more = min(wanted[request] - counts[request], free)
        counts[request], free = counts[request] + more, free - more
    return counts
