"""The worker is the one thread that touches a model. Its jobs yield what they wait for."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from typing import Any, TypeVar

from prefetch_rag.errors import BusyError, PrefetchRagError
from prefetch_rag.scheduling.events import Compute, Preempted, Rows, Steps, Wait
from prefetch_rag.scheduling.scheduler import Scheduler
from prefetch_rag.util.openmp import release_openmp_threads

T = TypeVar("T")
STEP_GRACE_S = 10.0


class Priority(IntEnum):
    ANSWER = 0
    MISS = 1
    """This is for building a chunk that a question needed."""
    BUILD = 2


@dataclass(eq=False)
class _Job:
    steps: Steps[Any]
    priority: Priority
    outcome: Future[Any] = field(default_factory=Future)
    wait: Wait | None = None
    compute: Compute | None = None

    @property
    def needs_step(self) -> bool:
        return bool(self.compute and not (self.compute.logits.done() or self.outcome.cancelled()))

    def is_ready(self) -> bool:
        if self.wait is None or self.outcome.cancelled():
            return True
        return self.wait.future.done() or time.monotonic() >= self.wait.deadline


class Worker:
    """The worker serves every ready answer or, if there is none, the most urgent build."""

    def __init__(
        self,
        scheduler: Scheduler,
        forward: Callable[[list[Rows]], list[Any]],
        mode: AbstractContextManager[object],
    ) -> None:
        """Start the thread, which runs within `mode`. `forward` returns each sequence's logits."""
        self._scheduler = scheduler
        self._forward = forward
        self._mode = mode
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._stopped = self._is_paused = self._is_serving = False
        self._process = os.getpid()
        self._running = Priority.ANSWER
        self._thread = threading.Thread(target=self._run, name="prefetch-rag model", daemon=True)
        self._thread.start()
        # A daemon thread that is inside torch when the interpreter ends aborts the process.
        atexit.register(self._stop_and_join)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._resume)

    def submit(self, steps: Steps[T], priority: Priority, max_jobs: float = inf) -> Future[T]:
        """Queue a job. Cancelling the future ends it after its current step."""
        # This comes first, because a fork copies locks that are held.
        if os.getpid() != self._process:
            raise PrefetchRagError(
                "the model's thread stayed in the parent process: call the LLM anew"
            )
        release_openmp_threads()
        job = _Job(steps, priority)
        with self._changed:
            if self._stopped:  # the interpreter is ending
                raise CancelledError
            alike = (each for each in self._jobs if each.priority == priority)
            if sum(not each.outcome.cancelled() for each in alike) >= max_jobs:
                raise BusyError(
                    f"the model already has max_calls={max_jobs} calls running or waiting: try "
                    f"again later, or raise that"
                )
            self._jobs.append(job)
            self._changed.notify_all()
        job.outcome.add_done_callback(self._wake)
        return job.outcome

    def run(self, steps: Steps[T], priority: Priority = Priority.BUILD) -> T:
        outcome = self.submit(steps, priority)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # After Ctrl-C, this ends the job.

    @property
    def job_count(self) -> int:
        return len(self._jobs)

    def should_preempt(self) -> bool:
        """Say whether the running job keeps a more urgent one waiting."""
        if self._running is Priority.ANSWER:
            return False
        with self._changed:
            return any(job.priority < self._running and job.is_ready() for job in self._jobs)

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def _stop_and_join(self) -> None:
        self.stop()
        self._thread.join(STEP_GRACE_S)

    def _pause(self) -> None:
        """Hold the thread between steps before a fork, so that the child inherits no held lock.

        MKL takes a lock in a step, and when OpenMP threads end.
        """
        if os.getpid() == self._process and threading.current_thread() is not self._thread:
            with self._changed:
                self._is_paused = True
                self._changed.wait_for(lambda: self._stopped or not self._is_serving, STEP_GRACE_S)

    def _resume(self) -> None:
        self._is_paused = False
        self._wake()

    def _wake(self, _: object = None) -> None:
        if os.getpid() == self._process:
            with self._changed:
                self._changed.notify_all()

    def _run(self) -> None:
        with self._mode:
            while not self._stopped:
                self._serve(self._next_round())
        for job in self._jobs:
            job.outcome.cancel()

    def _serve(self, jobs: list[_Job]) -> None:
        """Let each job say what it needs, then compute one step for all."""
        for job in jobs:
            self._running = job.priority
            if not (job.needs_step or self._stopped):
                self._advance(job)
        waiting = [job.compute for job in jobs if job.compute and job.needs_step]
        if waiting and not self._stopped:
            self._step(self._scheduler.schedule(waiting))

    def _step(self, batch: list[tuple[Compute, Rows]]) -> None:
        try:
            results = self._forward([rows for _, rows in batch])
        except Preempted:
            return
        except BaseException as error:
            for each in batch:
                if len(batch) == 1:
                    each[0].logits.set_exception(error)
                else:  # one request's fault must not end the others
                    self._step([each])
            return
        for (compute, rows), logits in zip(batch, results, strict=True):
            compute.advance(rows, logits)

    def _next_round(self) -> list[_Job]:
        with self._changed:
            self._is_serving = False
            self._changed.notify_all()
            while not self._stopped:
                self._changed.wait_for(lambda: not self._is_paused)
                if ready := [job for job in self._jobs if job.is_ready()]:
                    self._is_serving = True
                    answers = [job for job in ready if job.priority is Priority.ANSWER]
                    return answers or [min(ready, key=lambda job: job.priority)]
                if not self._jobs:
                    release_openmp_threads()
                soonest = min((job.wait.deadline for job in self._jobs if job.wait), default=inf)
                self._changed.wait(min(soonest - time.monotonic(), threading.TIMEOUT_MAX))
        return []

    def _advance(self, job: _Job) -> None:
        job.compute = None
        try:
            if job.outcome.cancelled():
                job.steps.close()
            event = next(job.steps)
            job.wait = event if isinstance(event, Wait) else None
            if isinstance(event, Wait):
                event.future.add_done_callback(self._wake)
            elif isinstance(event, Compute):
                job.compute = event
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
