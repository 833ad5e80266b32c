"""This back end runs a model on the Triton kernels."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.attention import Queries, Step, key_weights
from prefetch_rag.model.backends.base import Backend, BackendError, LoadRequest, Rates
from prefetch_rag.model.backends.compiled.families import why_unknown
from prefetch_rag.model.backends.compiled.placing import TRANSFORM_CODECS
from prefetch_rag.model.backends.gpu.batches import MAX_SCORED, Part
from prefetch_rag.model.backends.gpu.checks import (
    CheckError,
    check_placing,
    check_steps,
    time_steps,
)
from prefetch_rag.model.backends.gpu.devices import Device, described, is_interpreted, why_unserved
from prefetch_rag.model.backends.gpu.pages import PagedCache
from prefetch_rag.model.backends.graphs import RECORDERS
from prefetch_rag.model.backends.selfcheck import check
from prefetch_rag.model.copying import copy_modules
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.model.loading import addresses
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.placement import devices_of
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.scores import Scores, SummarisedRows
from prefetch_rag.scheduling.events import Preempted

if TYPE_CHECKING:
    from prefetch_rag.model.backends.gpu.runner import Result, Signals

# A drafted row also costs the host a little, however cheap it is on the device.
MIN_ROW_COST = 0.01


class TritonBackend(Backend):
    takes_leaves = True
    scored_rows = MAX_SCORED
    longest_draft = 15  # With the token before it, the draft fills a bucket.

    def __init__(self, model: Any, device: Device, borrowed: Iterable[int] = ()) -> None:
        """Wrap `model`, our copy of the modules. Weights at `borrowed` addresses are the user's."""
        # These import Triton, which a machine without a GPU need not have.
        from prefetch_rag.model.backends.gpu.network import Network
        from prefetch_rag.model.backends.gpu.placing import place
        from prefetch_rag.model.backends.gpu.runner import Runner

        super().__init__(model)
        self.runner = Runner(Network(model, device, set(borrowed)), device.buckets)
        self.step_rows = device.buckets[-1]
        self.dtype_name = str(model.dtype).removeprefix("torch.")
        self.description = f"{self.dtype_name}, Triton kernels ({device.name})"
        self._place = place
        self._vocabulary = model.config.vocab_size
        (heads, width), layers = self.kv_shapes[0], len(self.kv_shapes)
        self._page_shape = layers, 2, heads, device.page_tokens, width

    @classmethod
    def load(cls, request: LoadRequest) -> Self | None:
        dtype = request.dtype or request.model.dtype
        is_on_gpu = request.device.type == "cuda" and dtype in (torch.bfloat16, torch.float16)
        is_tried_out = request.device.type == "cpu" and is_interpreted() and dtype.is_floating_point
        if not (is_on_gpu or is_tried_out) or why_not(request):
            return None
        if not (reason := why_unserved(request.device)):
            try:
                return cls._checked(request, dtype)
            except CheckError as error:
                reason = f"they failed their self-check: {error}"
            except PrefetchRagError:  # the modules would raise it too
                raise
            except Exception as error:  # whatever it was, the modules can still answer
                reason = f"their self-check raised {describe(error)}"
        raise BackendError(f"this call ran without the GPU kernels, because {reason}")

    @classmethod
    def _checked(cls, request: LoadRequest, dtype: torch.dtype) -> Self:
        """Make the back end and check it. Every load does, as a new driver or Triton recompiles."""
        model, device = (
            copy_modules(request.model, request.device, dtype),
            described(request.device),
        )
        backend = cls(model, device, addresses(request.model.parameters()))
        backend.capabilities = check(model, backend, request.sample)
        if reason := backend.capabilities.plain_reason:
            raise CheckError(reason)
        if request.device.type in RECORDERS:
            backend._record(request.sample)
        else:
            check_steps(backend, request.sample)
        if not backend.capabilities.fixed_reason:
            check_placing(backend)
        if request.device.type == "cuda":
            subject = f"{request.fingerprint} {backend.description} {backend.note}"
            backend.rates = rates = measured_once(Rates, subject, partial(time_steps, backend))
            backend.row_cost = max(MIN_ROW_COST, rates.row_s / rates.step_s)
        backend.trim()
        return backend

    def _record(self, sample: list[int]) -> None:
        self.runner.warm_up()
        try:
            # A recording that fails may leave torch's CUDA state in disorder, so avoid a known one.
            if getattr(self.model, "is_loaded_in_8bit", False):
                raise CheckError("the 8-bit linears of bitsandbytes read values on the host")
            self.runner.record()
            check_steps(self, sample)
            return
        # A quantiser may read values on the host, for example.
        except (RuntimeError, CheckError) as error:
            self.note = f"steps were not replayed as graphs: {describe(error)}"
        self.runner.drop_graphs()
        check_steps(self, sample)

    def new_page(self) -> Tensor:
        return torch.empty(self._page_shape, dtype=self.dtype, device=self.device)

    def new_cache(self, capacity: int) -> PagedCache:
        form = self.dtype, self.device, self._page_shape[3]
        cache = PagedCache(self.kv_shapes, *form, partial(self._making_room, self.new_page))
        cache.grow(capacity)
        return cache

    def allocate(self, tokens: int, is_final: bool = False) -> KVCache:
        return self.new_cache(tokens)

    def grown(self, cache: KVCache, tokens: int) -> KVCache:
        _paged(cache).grow(tokens)
        return cache

    def free(self, cache: KVCache) -> None:
        """Do nothing, since each page goes back to torch's allocator with its last holder."""

    def score(self, tokens: list[int], steps: list[Step]) -> list[Scores]:
        logits, summaries, _ = self._run(tokens, steps, 0)
        spans = pairwise([0, *accumulate(step.scored for step in steps)])
        return [SummarisedRows(logits, first, summaries[first:end]) for first, end in spans]

    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        if steps[0].copies is None:
            return self._run(tokens, steps, shift).logits
        # Several texts take turns at the same positions, so each needs a replay of its own.
        (step,), at = steps, steps[0].positions
        starts = [0, *(row for row in range(1, len(at)) if at[row] <= at[row - 1]), len(at)]
        for start, stop in pairwise(starts):
            self._run(
                tokens[start:stop], [Step(step.cache, at[start:stop], step.should_preempt)], 0
            )
            steps[0].copies[..., start:stop, :] = step.cache.read(at[start], at[stop - 1] + 1)
        return torch.empty(0)

    def place_by_kernel(self, cache: KVCache, run: StoredRows) -> bool:
        is_suited = run.codec in TRANSFORM_CODECS and not self.rotation.interleaved
        if is_suited := is_suited and _suits_kernel(run, self._page_shape):
            table = _paged(cache).table_for(range(run.at, run.at + run.length))
            self._place(run, table, cache.blocks[0], self.rotation.frequencies)
        return is_suited

    def plain_sequence(self, reason: str) -> PlainSequence:
        return PlainSequence(self.model, self.model.config._attn_implementation, reason)

    def _run(self, tokens: list[int], steps: list[Step], shift: int) -> "Result":
        def give_way() -> None:
            if any(step.should_preempt and step.should_preempt() for step in steps):
                raise Preempted

        # On a device, an index out of range would end the process's use of it.
        if max(tokens) >= (vocabulary := self._vocabulary):
            raise PrefetchRagError(f"the model has {vocabulary} tokens, but got id {max(tokens)}")
        parts, row, slot = [], 0, 0
        for step in steps:
            own = tokens[row : (row := row + len(step.positions))]
            table = _paged(step.cache).table_for(step.positions).data_ptr()
            positions = [*(homes := step.positions)[: len(homes) - len(step.leaves)], *step.leaves]
            parts.append(Part(table, own, positions, homes, step.scored, step.choose))
        result = self.runner.run(parts, shift, give_way)
        for step in steps:
            rows = slice(slot, (slot := slot + step.scored))
            step.fill_signals = partial(self._fill_signals, result.signals, rows)
            step.windows.update(self.runner.network.windows)
        return result

    def _fill_signals(self, signals: list["Signals"], rows: slice, step: Step) -> None:
        network, by_kind = self.runner.network, zip(*(it.copies for it in signals), strict=True)
        queries, hidden = (torch.cat(each, 1)[:, rows] for each in by_kind)
        by_layer = zip(network.layers, queries.transpose(1, 2), strict=True)
        for number, (layer, own) in enumerate(by_layer):
            step.queries[number] = Queries(own, layer.window, _weigher(layer.scaling))
        step.hidden = dict(zip(network.band, hidden, strict=True))


def _suits_kernel(run: StoredRows, page_shape: tuple[int, ...]) -> bool:
    """Say whether a run's tensors have the dtypes and shapes that the kernel expects.

    The kernel takes every size on trust, so a file's word for them is not enough.
    """
    *planes, _, width = page_shape
    tokens, terms = max(run.rows.stop, run.stored["codes"].shape[-1]), run.features.shape[1]
    wanted = (
        (run.stored["codes"], torch.int8, (*planes, width, tokens)),
        (run.stored["basis"], torch.bfloat16, (*planes, width, width)),
        (run.stored["steps"], torch.float32, (*planes, width)),
        (run.stored["means"], torch.float32, (*planes, width)),
        (run.shifts, torch.float32, (*planes, terms, width)),
    )
    return all(it is None or (it.dtype, it.shape) == (kind, shape) for it, kind, shape in wanted)


def _paged(cache: KVCache) -> PagedCache:
    assert isinstance(cache, PagedCache)
    return cache


@lru_cache
def _weigher(scaling: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Return one function for each scaling, so that layers that share it are weighed together."""
    return partial(key_weights, mask=None, scaling=scaling, softcap=None, sinks=None)


def why_not(request: LoadRequest) -> str | None:
    """Say why the kernels are not meant for this model, if they are not."""
    if reason := why_unknown(request.model, keeps_linears=True):
        return reason
    return "its layers lie on several devices" if len(devices_of(request.model)) > 1 else None
