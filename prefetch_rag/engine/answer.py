"""An answer is one call's stream of events. Whole, streamed and async answers all read it."""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field

from prefetch_rag.engine.recorder import Recorder
from prefetch_rag.engine.request import Reader
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.reporting.report import FinishReason, Report, current_collectors
from prefetch_rag.scheduling.budget import KVBudget
from prefetch_rag.scheduling.events import Called, Notice, Reasoning, Steps, Text, Wait
from prefetch_rag.scheduling.worker import Priority

# A stream that nobody has read for this long gives its KV up to a call that waits for room.
UNREAD_S = 60.0

Event = str | Reasoning | Called | Notice


@dataclass
class _Piece:
    event: Event
    taken: Future[None] = field(default_factory=Future)

    def take(self) -> Event:
        self.taken.set_result(None)
        return self.event


class Answer:
    """An answer starts when it is first read, and is cancelled when its reader stops.

    Read it only once. Its `report` is final when the reading ends.
    """

    def __init__(
        self,
        runtime: Runtime,
        job: Callable[[Recorder], Steps[FinishReason]],
        max_calls: int,
        log: Callable[[Report], None],
        reader: Reader,
    ) -> None:
        self._reader = reader
        self.report = Report()
        self._runtime = runtime
        self._max_calls = max_calls
        self._job = job
        self._log = log
        self._collectors = current_collectors()
        self._started = 0.0

    def stream(self) -> Generator[str, None, None]:
        with closing(self.events()) as events:
            yield from (each for each in events if isinstance(each, str))

    def events(self, is_whole: bool = False) -> Generator[Event, None, None]:
        """Yield the answer's events as they come.

        With `is_whole`, the text comes in one piece, and no token wakes the reader.
        """
        pieces: queue.SimpleQueue[_Piece | None] = queue.SimpleQueue()
        outcome = self._start(pieces.put, is_whole)
        try:
            while piece := pieces.get():
                yield piece.take()
            self.report.finish_reason = outcome.result()
        finally:
            self._end(outcome)

    async def aevents(self, is_whole: bool = False) -> AsyncGenerator[Event, None]:
        loop = self._reader.loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[_Piece | None] = asyncio.Queue()

        def deliver(piece: _Piece | None) -> None:
            # Once the reader's loop has closed this raises, which ends the job.
            if piece or not loop.is_closed():
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        outcome = self._start(deliver, is_whole)
        try:
            while piece := await pieces.get():
                yield piece.take()
            self.report.finish_reason = outcome.result()
        finally:
            self._end(outcome)

    def _start(
        self, deliver: Callable[[_Piece | None], None], is_whole: bool
    ) -> Future[FinishReason]:
        self._started = time.perf_counter()
        steps = self._job(Recorder(self.report, self._started))
        steps = _gathered(steps) if is_whole else steps
        steps = _paced(steps, deliver, self._runtime.scheduler.budget)
        try:
            outcome = self._runtime.worker.submit(steps, Priority.ANSWER, self._max_calls)
        except PrefetchRagError as refusal:  # it is read and reported as any failure is
            outcome = Future()
            outcome.set_exception(refusal)
        outcome.add_done_callback(lambda _: deliver(None))
        return outcome

    def _end(self, outcome: Future[FinishReason]) -> None:
        if not outcome.cancel() and (error := outcome.exception()):
            self.report.note(f"the call failed: {describe(error)}")
        # The report is copied, because a cancelled job may still be in its last step.
        self.report = self.report.model_copy(deep=True)
        self.report.total_s = time.perf_counter() - self._started
        self._log(self.report)
        for reports in self._collectors:
            reports.append(self.report)


def _gathered(steps: Steps[FinishReason]) -> Steps[FinishReason]:
    """Hold the reasoning and the text back until the answer has ended."""
    thought, said = list[str](), list[str]()
    with closing(steps):
        while True:
            try:
                event = next(steps)
            except StopIteration as end:
                reason: FinishReason = end.value
                break
            if isinstance(event, Text | Reasoning):
                (said if isinstance(event, Text) else thought).append(event.text)
            else:
                yield event
    yield from (it for it in (Reasoning("".join(thought)), Text("".join(said))) if it.text)
    return reason


def _paced(
    steps: Steps[FinishReason], deliver: Callable[[_Piece], None], budget: KVBudget
) -> Steps[FinishReason]:
    """Deliver the text, and stay at most one step ahead of its reader.

    A framework may drop a cancelled stream without closing it. Such a job then waits for the
    garbage collector, and not on the model.
    """
    newest = due = None
    with closing(steps):
        while True:
            try:
                event = next(steps)
            except StopIteration as end:
                reason: FinishReason = end.value
                return reason
            if isinstance(event, Text | Reasoning):
                deliver(newest := _Piece(event.text if isinstance(event, Text) else event))
                continue
            if isinstance(event, Called | Notice):
                deliver(_Piece(event))
                continue
            yield event
            while due and not due.taken.done():
                yield Wait(due.taken, time.monotonic() + UNREAD_S)
                if budget.has_queue() and not due.taken.done():
                    raise PrefetchRagError(
                        f"this answer was not read for {UNREAD_S:g} s, and other calls needed "
                        f"its part of working_kv_mb"
                    )
            due = newest
