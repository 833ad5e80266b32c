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

from prefetch_rag.errors import BusyError, PrefetchRagError
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.util.openmp import release_openmp_threads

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
    """Advances every ready answer in turn, or with none, the oldest ready build."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._stopped = False
        self._running = Priority.ANSWER
        self._thread = threading.Thread(target=self._run, name="prefetch-rag model", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch when the interpreter ends aborts the process.
        atexit.register(self._stop_and_join)

    def submit(self, steps: Steps[T], priority: Priority, max_jobs: float = inf) -> Future[T]:
        """Queue a job. Cancelling the future ends it after its current step."""
        release_openmp_threads()
        job = _Job(steps, priority)
        with self._changed:
            if not self._thread.is_alive():
                raise PrefetchRagError(
                    "the model's thread is gone: create the LLM after a fork, not before it"
                )
            alike = (each for each in self._jobs if each.priority == priority)
            if sum(not each.outcome.cancelled() for each in alike) >= max_jobs:
                raise BusyError(
                    f"the model already has max_calls={max_jobs} calls running or waiting: try "
                    f"again later, or raise that"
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

    def should_preempt(self) -> bool:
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
            while jobs := self._next_round():
                self._running = jobs[-1].priority
                while jobs and not self._stopped:  # an idle thread must keep no job alive
                    self._advance(jobs.pop())
        for job in self._jobs:
            job.outcome.cancel()

    def _next_round(self) -> list[_Job]:
        """The oldest last."""
        with self._changed:
            while not self._stopped:
                if ready := [job for job in self._jobs if job.is_ready()]:
                    answers = [job for job in ready if job.priority is Priority.ANSWER]
                    return answers[::-1] or ready[:1]
                if not self._jobs:
                    release_openmp_threads()
                soonest = min((job.wait.deadline for job in self._jobs if job.wait), default=inf)
                self._changed.wait(min(soonest - time.monotonic(), threading.TIMEOUT_MAX))
        return []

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
