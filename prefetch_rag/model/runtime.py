"""A loaded model, ready to step, shared by every LLM object that runs it."""

import logging
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.backends.compiled.binding import Kernels, load_kernels
from prefetch_rag.model.backends.compiled.build import KernelError
from prefetch_rag.model.backends.compiled.model import CompiledModel
from prefetch_rag.model.backends.compiled.weights import why_unsuited
from prefetch_rag.model.backends.cpu import cpu_flags, cpu_identity
from prefetch_rag.model.backends.linears import pack_linears
from prefetch_rag.model.backends.probe import (
    COMPILED,
    ComputeConfig,
    Verdict,
    choose_compute_config,
    judge_kernels,
)
from prefetch_rag.model.backends.selfcheck import Capabilities, check
from prefetch_rag.model.batch import Batch
from prefetch_rag.model.fingerprint import fingerprint
from prefetch_rag.model.hidden_states import watch_hidden_states
from prefetch_rag.model.loading import DTYPES, addresses, copy_modules
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.positions import Rotation, context_window
from prefetch_rag.model.sequence import (
    CAPACITY_UNIT,
    PlainSequence,
    TunedSequence,
    kv_heads,
    step_together,
    use_tuned_attention,
)
from prefetch_rag.scheduling.budget import KVBudget
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.scheduling.worker import Worker

logger = logging.getLogger(__name__)

SPARE_FACTOR = 2
NEEDS_KERNELS = 'dtype="int8" needs the compiled kernels'


class Runtime:
    """Only jobs on `worker` may use the model or its sequences."""

    model: Any
    compute_config: ComputeConfig
    capabilities: Capabilities

    def __init__(
        self,
        model: Any,
        fingerprint: str,
        device: torch.device,
        dtype: torch.dtype | None,
        sample: list[int],
    ) -> None:
        self.fingerprint = fingerprint
        self.window = context_window(model.config)
        self.rotation: Rotation | None = None
        self.kernels: Kernels | None = None
        self.note: str | None = None
        self._plain_attention = model.config._attn_implementation
        self._spare: TunedSequence | None = None
        self._batch = Batch(step_together, device.type == "cpu")
        self.room = KVBudget()
        self.worker = Worker()
        weakref.finalize(self, self.worker.stop)
        self.worker.run(self._tune(model, device, dtype, sample))

    def _tune(
        self, model: Any, device: torch.device, dtype: torch.dtype | None, sample: list[int]
    ) -> Steps[None]:
        if self._may_compile(model, device, dtype):
            try:
                self._compile(model, dtype == torch.int8, sample)
            except KernelError as error:
                if dtype == torch.int8:
                    raise PrefetchRagError(f"{NEEDS_KERNELS}, but {error}") from error
                self.note = f"this call ran without the compiled kernels, because {error}"
        if not self.kernels:
            yield from self._tune_modules(model, device, dtype, sample)
        if not self.why_not_relocatable():
            self.rotation = self.capabilities.rotation(self.model)

    def _may_compile(self, model: Any, device: torch.device, dtype: torch.dtype | None) -> bool:
        is_bf16 = model.dtype == torch.bfloat16 and dtype in (None, torch.bfloat16)
        if not (is_bf16 or dtype == torch.int8):
            return False
        if device.type == "cpu" and "avx2" in cpu_flags():
            reason = why_unsuited(model)
        else:
            reason = "they run only on x86 CPUs with AVX2, under Linux"
        if reason and dtype == torch.int8:
            raise PrefetchRagError(f"{NEEDS_KERNELS}, which cannot run this model: {reason}")
        return not reason

    def _compile(self, model: Any, is_int8: bool, sample: list[int]) -> None:
        kernels = load_kernels()
        subject = f"{self.fingerprint} {kernels.name} {cpu_identity()}"
        judge = partial(judge_kernels, model, kernels)
        if not (is_int8 or measured_once(Verdict, subject, judge).is_compiled):
            return
        compiled = CompiledModel(model, kernels, is_int8)
        capabilities = measured_once(
            Capabilities,
            subject,
            lambda: check(copy_modules(model, model.device, model.dtype), compiled, sample),
        )
        if capabilities.plain_reason:
            raise KernelError(f"with them, {capabilities.plain_reason}")
        if capabilities.tuned_length < self.window:  # they have no plain path for longer texts
            raise KernelError("its config names a sliding window that no layer has")
        self.model, self.capabilities, self.kernels = compiled, capabilities, kernels
        self.compute_config = ComputeConfig(
            dtype="int8" if is_int8 else "bfloat16", backend=COMPILED
        )

    def _tune_modules(
        self, model: Any, device: torch.device, dtype: torch.dtype | None, sample: list[int]
    ) -> Steps[None]:
        self.compute_config = measured_once(
            ComputeConfig,
            f"{self.fingerprint} {model.dtype} {dtype} {device.type} {cpu_identity()}",
            lambda: choose_compute_config(model, device, dtype),
        )
        yield None
        plain = copy_modules(model, device, DTYPES[self.compute_config.dtype])
        tuned = copy_modules(plain, plain.device, plain.dtype)
        try:
            use_tuned_attention(tuned, self.compute_config.attention)
            pack_linears(tuned, self.compute_config.backend)
            watch_hidden_states(tuned)
            self.capabilities = measured_once(
                Capabilities,
                f"{self.fingerprint} {self.compute_config} {device.type}",
                lambda: check(plain, tuned, sample),
            )
        except Exception as error:  # any failure here only means that the model is not for us
            self.capabilities = Capabilities(
                plain_reason=f"the self-check raised {describe(error)}"
            )
        if self.capabilities.plain_reason:
            logger.warning("this model runs on the plain path: %s", self.capabilities.plain_reason)
        self.model = plain if self.capabilities.plain_reason else tuned

    def _why_plain(self, length: int) -> str | None:
        if self.capabilities.plain_reason:
            return f"this model runs on the plain path, because {self.capabilities.plain_reason}"
        if length > (limit := self.capabilities.tuned_length):
            return (
                f"this call ran on the plain path: it may reach {length} tokens, and the "
                f"model's positions or masks change after {limit}"
            )
        return None

    def why_not_relocatable(self) -> str | None:
        """Why KV cannot be stored for use at other positions, if it cannot."""
        reason = self.capabilities.plain_reason or self.capabilities.fixed_reason
        return reason and f"this model's KV cannot be moved, because {reason}"

    @contextmanager
    def sequence(self, length: int) -> Iterator[TunedSequence | PlainSequence]:
        """A sequence on the fastest path that serves a text of up to this many tokens."""
        if reason := self._why_plain(length):
            yield PlainSequence(self.model, self._plain_attention, reason)
        else:
            with self.tuned_sequence() as sequence:
                yield sequence

    @contextmanager
    def call_sequence(self, length: int) -> Iterator[TunedSequence | PlainSequence]:
        """A `sequence` that shares its steps with those of the other calls."""
        if self._spare and self._spare.kv.shape[3] > SPARE_FACTOR * (length + CAPACITY_UNIT):
            self._spare = None  # or under a mixed load, every buffer would grow to the largest
        with self.sequence(length) as sequence, ExitStack() as stack:
            if isinstance(sequence, TunedSequence):
                stack.enter_context(sequence.sharing(self._batch))
            yield sequence

    def kv_bytes(self, tokens: int) -> int:
        config = self.model.config.get_text_config()
        # A model on the plain path may have no heads. Its KV is no wider than its hidden state.
        plain = self.capabilities.plain_reason
        width = getattr(config, "hidden_size", 0) if plain else math.prod(kv_heads(config))
        layers = getattr(config, "num_hidden_layers", 0)
        return int(2 * tokens * layers * width * self.model.dtype.itemsize)

    @contextmanager
    def tuned_sequence(self) -> Iterator[TunedSequence]:
        # Fresh memory costs a page fault every 4 KB, so the last buffer is kept for the next.
        sequence = self._spare or TunedSequence(self.model, self.worker.should_preempt)
        self._spare = None
        try:
            yield sequence
        finally:
            sequence.release()
            self._spare = sequence


_runtimes: weakref.WeakValueDictionary[object, Runtime] = weakref.WeakValueDictionary()
_loading = threading.Lock()


def shared_runtime(
    model: Any, is_ours: bool, device: torch.device, dtype: torch.dtype | None, sample: list[int]
) -> Runtime:
    name = fingerprint(model) + (" int8" if dtype == torch.int8 else "")
    # A user may change their model later, so it never lends its weights to another one's LLM.
    key = (
        name,
        None if is_ours else (id(model), addresses(model.parameters())),
        model.dtype,
        device,
        dtype,
    )
    with _loading:
        if (runtime := _runtimes.get(key)) is None:
            runtime = _runtimes[key] = Runtime(model, name, device, dtype, sample)
        return runtime
