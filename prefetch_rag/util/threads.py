"""Work that may never return runs on daemon threads, so it holds up no other work and no exit."""

import atexit
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

from prefetch_rag.errors import PrefetchRagError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

THREAD_NAME = "prefetch-rag background"
EXIT_GRACE_S = 1.0
MAX_OVERDUE = 16
# This limit covers all callees together, as some are made anew for each request.
MAX_OVERDUE_IN_ALL = 256
TRIAL_EVERY_S = 60.0


def in_background(work: Callable[[], T], context: contextvars.Context | None = None) -> Future[T]:
    _give_grace_at_exit()
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()  # A running future cannot be cancelled.

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    own = context.copy() if context is not None else contextvars.Context()
    threading.Thread(target=own.run, args=(run,), name=THREAD_NAME, daemon=True).start()
    return result


def on_this_thread(work: Callable[[], T], context: contextvars.Context) -> Future[T]:
    """Do the work now, and return its outcome in the form that `in_background` does."""
    result: Future[T] = Future()
    try:
        result.set_result(context.copy().run(work))
    except Exception as error:
        result.set_exception(error)
    return result


def in_parallel(work: Callable[[K], T], items: Iterable[K], threads: int) -> dict[K, Future[T]]:
    """Start work on each item, in order, on at most so many threads."""
    results = {item: Future[T]() for item in items}
    for result in results.values():
        result.set_running_or_notify_cancel()
    waiting = deque(results)

    def run() -> None:
        with suppress(IndexError):  # nothing is left
            while True:
                result = results[item := waiting.popleft()]
                try:
                    result.set_result(work(item))
                except BaseException as error:
                    result.set_exception(error)

    for _ in range(min(threads, len(results))):
        in_background(run)
    return results


def wait_for_background(timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


@cache
def _give_grace_at_exit() -> None:
    """Wait briefly at exit, since a thread that is still inside torch would abort the process."""
    atexit.register(wait_for_background, EXIT_GRACE_S)


class HungCalls:
    """This counts the calls that are overdue, since their threads cannot be ended from outside.

    A callee that has too many is tried only now and then, until it answers again.
    """

    def __init__(self) -> None:
        self._calls: dict[object, tuple[Hashable, float]] = {}

    @contextmanager
    def watch(self, callee: Hashable, timeout_s: float) -> Iterator[None]:
        now, call = time.monotonic(), object()
        calls = self._calls.copy()
        counts_all = sum(now - at > timeout_s for _, at in calls.values()) >= MAX_OVERDUE_IN_ALL
        began = {each: at for each, (own, at) in calls.items() if counts_all or own == callee}
        overdue = [each for each, at in began.items() if now - at > timeout_s]
        is_trial = len(overdue) >= MAX_OVERDUE
        if is_trial and now - max(began.values()) < timeout_s + TRIAL_EVERY_S:
            raise PrefetchRagError(f"not called: {len(overdue)} earlier calls have not returned")
        self._calls[call] = callee, now
        try:
            yield
        finally:
            self._calls.pop(call, None)
        for each in overdue if is_trial else []:
            self._calls.pop(each, None)

    def call(self, work: Callable[[], T], timeout_s: float) -> T:
        def watched() -> T:
            with self.watch(None, timeout_s):
                return work()

        if not wait([result := in_background(watched)], timeout_s).done:
            raise TimeoutError(f"no answer within {timeout_s:g} s")
        return result.result()
