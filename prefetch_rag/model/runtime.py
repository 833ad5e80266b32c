"""A runtime holds a model's back end, thread and scheduler for every LLM object that runs it."""

import logging
import math
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar

import torch

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.backends.base import Backend, LoadRequest
from prefetch_rag.model.backends.selection import load_backend, why_slower
from prefetch_rag.model.device_memory import free_bytes
from prefetch_rag.model.kv_layout import plain_kv_layers
from prefetch_rag.model.loading import addresses
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.positions import context_window
from prefetch_rag.model.scores import Scores
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.scheduling.events import Rows, Steps, Wait
from prefetch_rag.scheduling.scheduler import Scheduler
from prefetch_rag.scheduling.worker import Worker
from prefetch_rag.util.openmp import has_lasting_threads, release_openmp_threads
from prefetch_rag.util.threads import in_background

logger = logging.getLogger(__name__)

T = TypeVar("T")
DEFAULT_KV_MB = 4096
# The rest of a GPU's free memory is for hot chunks, kept prefixes, and the user's other models.
KV_SHARE = 0.6


def _step(batch: list[Rows]) -> list[Scores]:
    backend: Backend = batch[0].sequence.backend
    return backend.step(batch)


class Runtime:
    """Only jobs on `worker` may use the back end or its sequences."""

    def __init__(self, request: LoadRequest, backends: Sequence[type[Backend]]) -> None:
        def load() -> Steps[tuple[Backend, str | None]]:
            yield None
            if request.device.type == "cuda":  # each thread has a current device of its own
                torch.cuda.set_device(request.device)
            return load_backend(request, backends)

        self.fingerprint = request.fingerprint
        self.window = context_window(request.model.config)
        self.scheduler = Scheduler(is_cpu=request.device.type == "cpu")
        self.worker = Worker(self.scheduler, _step, torch.inference_mode())
        weakref.finalize(self, self.worker.stop)
        self.backend, self.note = self.worker.run(load())
        self.scheduler.step_rows = self.backend.step_rows
        self.capabilities = self.backend.capabilities
        model = self.backend.model
        self.device = self.backend.device
        self.scheduler.budget.free_bytes = partial(free_bytes, self.device)
        self.dtype: torch.dtype = model.dtype
        self.rotation = None if self.why_not_relocatable() else self.backend.rotation
        free_mb = free_bytes(self.device) / 2**20
        self.kv_cap_mb = DEFAULT_KV_MB if free_mb == math.inf else round(KV_SHARE * free_mb)
        """This is what `working_kv_mb=None` stands for."""
        self.why_no_kernels = None if self.note else why_slower(request, self.backend)

    def row_cost(self) -> float:
        """Return what a drafted row costs now, as a share of its request's step."""
        sharing = max(1, self.scheduler.budget.running)
        return self.backend.row_cost * sharing / (1 + self.backend.row_cost * (sharing - 1))

    def longest_draft(self) -> int:
        """Return the most tokens that a call may draft, so that one step can score every call's."""
        own_rows = self.backend.scored_rows // max(1, self.scheduler.budget.running)
        return max(0, min(self.backend.longest_draft, own_rows - 1))

    def aside(self, work: Callable[[], T], is_long: bool = False) -> Steps[T]:
        """Do work that needs no model on another thread, if it would hold up other calls.

        A job that waits misses a step. On a CPU that costs more than any short work does.
        """
        is_shared = self.device.type != "cpu" and self.worker.job_count > 1
        if not (is_long or is_shared):
            return work()
        yield Wait(result := in_background(work))
        return result.result()

    def why_not_relocatable(self) -> str | None:
        """Say why KV cannot be stored for use at other positions, if it cannot."""
        reason = self.capabilities.plain_reason or self.capabilities.fixed_reason
        return reason and f"this model's KV cannot be moved, because {reason}"

    def why_plain(self, length: int) -> str | None:
        """Say why a text of up to this many tokens needs the plain path, if it does."""
        if reason := self.capabilities.plain_reason:
            return f"this model runs on the plain path, because {reason}"
        if length > (limit := self.capabilities.tuned_length):
            return (
                f"this call ran on the plain path: it may reach {length} tokens, and the "
                f"model's positions or masks change after {limit}"
            )
        return None

    def sequence(self, length: int) -> AbstractContextManager[TunedSequence | PlainSequence]:
        """Lend a sequence for a text of up to this many tokens, on the fastest path for it."""
        reason = self.why_plain(length)
        return self.plain_sequence(reason) if reason else self.tuned_sequence(length)

    @contextmanager
    def plain_sequence(self, reason: str, step_rows: int | None = None) -> Iterator[PlainSequence]:
        with self._memory_errors():
            sequence = self.backend.plain_sequence(reason)
            sequence.step_rows = step_rows
            yield sequence

    @contextmanager
    def tuned_sequence(self, length: int = 0) -> Iterator[TunedSequence]:
        with self._memory_errors():
            sequence = TunedSequence(self.backend, self.worker.should_preempt, length)
            try:
                yield sequence
            finally:
                sequence.release()

    @contextmanager
    def _memory_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            self.backend.trim()
            traceback.clear_frames(error.__traceback__)  # they hold the tensors of the failed step
            raise PrefetchRagError(
                f"{self.device} ran out of memory in this call: lower working_kv_mb or "
                f"memory_cap_mb, retrieve fewer chunks, or free some of its memory"
            ) from error

    def kv_bytes(self, tokens: int, is_plain: bool = False) -> int:
        """Return the size of a text's KV. Only the plain path drops what has left a window."""
        if not is_plain:
            return self.backend.kv_bytes(tokens)
        layers = plain_kv_layers(self.backend.model.config.get_text_config())
        values = sum(each * min(tokens, window or tokens) for each, window in layers)
        return values * self.dtype.itemsize


_runtimes: weakref.WeakValueDictionary[object, Runtime] = weakref.WeakValueDictionary()
_loading = threading.Lock()


def _forget_the_parents() -> None:
    global _loading
    _loading = threading.Lock()
    if _runtimes and has_lasting_threads(torch._C.__file__):
        logger.warning(
            "this torch's OpenMP hangs after a fork, so the child runs on one thread: "
            "upgrade torch, or make the LLM after forking"
        )
        torch.set_num_threads(1)
    _runtimes.clear()


if hasattr(os, "register_at_fork"):
    # A child would wait for ever for the OpenMP threads of the thread that forked.
    os.register_at_fork(before=release_openmp_threads, after_in_child=_forget_the_parents)


def shared_runtime(
    request: LoadRequest, is_ours: bool, backends: Sequence[type[Backend]]
) -> Runtime:
    model = request.model
    # A user may change their model later, so it never lends its weights to another one's LLM.
    owner = None if is_ours else (id(model.get_input_embeddings()), addresses(model.parameters()))
    key = (request.fingerprint, owner, model.dtype, request.device, request.dtype, *backends)
    with _loading:
        if (runtime := _runtimes.get(key)) is None:
            runtime = _runtimes[key] = Runtime(request, backends)
        return runtime
