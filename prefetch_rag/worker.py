"""The one thread that touches a model. Jobs are generators, advanced a step at a time."""

import atexit
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from typing import Any, TypeVar

import torch

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.events import Steps, Wait
from prefetch_rag.openmp import dismiss_team

T = TypeVar("T")
EXIT_GRACE_S = 10.0


class Priority(IntEnum):
    ANSWER = 0
    BUILD = 1


@dataclass(eq=False)
class _Job:
    steps: Steps[Any]
    priority: Priority
    outcome: Future[Any] = field(default_factory=Future)
    wait: Wait | None = None

    def is_ready(self) -> bool:
        if self.wait is None or self.outcome.cancelled():
            return True
        return self.wait.future.done() or time.monotonic() >= self.wait.deadline


class Worker:
    """Runs the oldest ready job of the highest priority; one that waits gives up its turn."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._stopped = False
        self._running = Priority.ANSWER
        self._thread = threading.Thread(target=self._run, name="prefetch-rag model", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch when the interpreter ends aborts the process.
        atexit.register(self._stop_and_join)

    def submit(self, steps: Steps[T], priority: Priority) -> Future[T]:
        """Queue a job. Cancelling the future ends it after its current step."""
        dismiss_team()
        job = _Job(steps, priority)
        with self._changed:
            if not self._thread.is_alive():
                raise PrefetchRagError(
                    "the model's thread is gone: create the LLM after a fork, not before it"
                )
            self._jobs.append(job)
            self._changed.notify()
        job.outcome.add_done_callback(self._wake)
        return job.outcome

    def run(self, steps: Steps[T], priority: Priority = Priority.BUILD) -> T:
        outcome = self.submit(steps, priority)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # on Ctrl-C

    def is_outranked(self) -> bool:
        """Whether the running job keeps a more urgent one waiting."""
        if self._running is Priority.ANSWER:
            return False
        with self._changed:
            return any(job.priority < self._running and job.is_ready() for job in self._jobs)

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def _stop_and_join(self) -> None:
        self.stop()
        self._thread.join(EXIT_GRACE_S)

    def _wake(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify()

    def _run(self) -> None:
        with torch.inference_mode():
            while job := self._next_job():
                self._running = job.priority
                self._advance(job)
                del job  # an idle thread must not keep the model alive
        for job in self._jobs:
            job.outcome.cancel()

    def _next_job(self) -> _Job | None:
        with self._changed:
            while not self._stopped:
                if ready := [job for job in self._jobs if job.is_ready()]:
                    return min(ready, key=lambda job: job.priority)
                if not self._jobs:
                    dismiss_team()
                soonest = min((job.wait.deadline for job in self._jobs if job.wait), default=inf)
                self._changed.wait(min(soonest - time.monotonic(), threading.TIMEOUT_MAX))
        return None

    def _advance(self, job: _Job) -> None:
        try:
            if job.outcome.cancelled():
                job.steps.close()
            event = next(job.steps)
            job.wait = event if isinstance(event, Wait) else None
            if isinstance(event, Wait):
                event.future.add_done_callback(self._wake)
        except BaseException as end:
            with self._changed:
                self._jobs.remove(job)
            with suppress(Exception):
                job.steps.close()
            if not job.outcome.set_running_or_notify_cancel():
                return
            if isinstance(end, StopIteration):
                job.outcome.set_result(end.value)
            else:
                job.outcome.set_exception(end)
