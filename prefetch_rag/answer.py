"""One call's event stream. Whole, streamed and async answers are all views of it."""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future

from prefetch_rag.events import Steps, Text
from prefetch_rag.report import FinishReason, Report, current_collectors
from prefetch_rag.worker import Priority, Worker


class Answer:
    """Starts when it is first read, and is cancelled when its reader stops. Read it once.

    `report` is final when the reading ends.
    """

    def __init__(
        self, worker: Worker, write: Callable[[Report, float], Steps[FinishReason]]
    ) -> None:
        self.report = Report()
        self._worker = worker
        self._write = write
        self._collectors = current_collectors()
        self._started = 0.0

    def stream(self) -> Generator[str, None, None]:
        events: queue.SimpleQueue[Text | None] = queue.SimpleQueue()
        outcome = self._start(events.put)
        try:
            while event := events.get():
                yield event.text
            self.report.finish_reason = outcome.result()
        finally:
            self._end(outcome)

    async def astream(self) -> AsyncGenerator[str, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Text | None] = asyncio.Queue()

        def deliver(event: Text | None) -> None:
            # Once the reader's loop has closed this raises, which ends the job.
            if event or not loop.is_closed():
                loop.call_soon_threadsafe(events.put_nowait, event)

        outcome = self._start(deliver)
        try:
            while event := await events.get():
                yield event.text
            self.report.finish_reason = outcome.result()
        finally:
            self._end(outcome)

    def _start(self, deliver: Callable[[Text | None], None]) -> Future[FinishReason]:
        self._started = time.perf_counter()
        steps = self._write(self.report, self._started)
        outcome = self._worker.submit(steps, Priority.ANSWER, deliver)
        outcome.add_done_callback(lambda _: deliver(None))
        return outcome

    def _end(self, outcome: Future[FinishReason]) -> None:
        if not outcome.cancel() and outcome.exception():
            return
        # A copy, because a cancelled job may still be in its last step.
        self.report = self.report.model_copy(deep=True)
        self.report.total_s = time.perf_counter() - self._started
        for reports in self._collectors:
            reports.append(self.report)
