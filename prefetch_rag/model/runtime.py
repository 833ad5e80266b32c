"""A model's back end, thread and scheduler, shared by every LLM object that runs it."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from prefetch_rag.model.backends.base import Backend, LoadRequest
from prefetch_rag.model.backends.selection import load_backend, why_slower
from prefetch_rag.model.kv_pool import SequencePool
from prefetch_rag.model.loading import addresses
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.positions import context_window
from prefetch_rag.model.sequence import TunedSequence, kv_heads, step_together
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.scheduling.scheduler import Scheduler
from prefetch_rag.scheduling.worker import Worker
from prefetch_rag.util.openmp import has_lasting_threads, release_openmp_threads

logger = logging.getLogger(__name__)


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
        self.worker = Worker(self.scheduler, step_together, torch.inference_mode())
        weakref.finalize(self, self.worker.stop)
        self.backend, self.note = self.worker.run(load())
        self.capabilities = self.backend.capabilities
        model = self.backend.model
        self.device = self.backend.device
        self.dtype: torch.dtype = model.dtype
        self.rotation = None if self.why_not_relocatable() else self.capabilities.rotation(model)
        self.why_no_kernels = None if self.note else why_slower(request, self.backend)
        self._pool = SequencePool(self.backend, self.worker.should_preempt)

    def row_cost(self) -> float:
        """What a drafted row costs now, as a share of the time that its request's step takes."""
        sharing = max(1, self.scheduler.budget.running) if self.device.type == "cpu" else 1
        return self.backend.row_cost * sharing / (1 + self.backend.row_cost * (sharing - 1))

    def why_not_relocatable(self) -> str | None:
        """Why KV cannot be stored for use at other positions, if it cannot."""
        reason = self.capabilities.plain_reason or self.capabilities.fixed_reason
        return reason and f"this model's KV cannot be moved, because {reason}"

    def why_plain(self, length: int) -> str | None:
        """Why a text of up to this many tokens needs the plain path, if it does."""
        if reason := self.capabilities.plain_reason:
            return f"this model runs on the plain path, because {reason}"
        if length > (limit := self.capabilities.tuned_length):
            return (
                f"this call ran on the plain path: it may reach {length} tokens, and the "
                f"model's positions or masks change after {limit}"
            )
        return None

    def sequence(self, length: int) -> AbstractContextManager[TunedSequence | PlainSequence]:
        """On the fastest path that serves a text of up to this many tokens."""
        if reason := self.why_plain(length):
            return nullcontext(self.backend.plain_sequence(reason))
        return self._pool.borrow(length)

    def tuned_sequence(self) -> AbstractContextManager[TunedSequence]:
        return self._pool.borrow()

    def kv_bytes(self, tokens: int) -> int:
        config = self.backend.model.config.get_text_config()
        # A model on the plain path may have no heads. Its KV is no wider than its hidden state.
        plain = self.capabilities.plain_reason
        width = getattr(config, "hidden_size", 0) if plain else math.prod(kv_heads(config))
        layers = getattr(config, "num_hidden_layers", 0)
        return int(2 * tokens * layers * width * self.dtype.itemsize)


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
