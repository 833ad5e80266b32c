"""This back end runs transformers' own modules, with our attention and packed linears in them."""

from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AttentionInterface

from prefetch_rag.errors import describe
from prefetch_rag.model.attention import KERNELS, Step, attend, scored_indices
from prefetch_rag.model.backends.base import Backend, Capabilities, LoadRequest
from prefetch_rag.model.backends.compiled.lending import with_kernel_linears
from prefetch_rag.model.backends.cpu import cpu_identity
from prefetch_rag.model.backends.graphs import MAX_ROWS, Graphs, can_record
from prefetch_rag.model.backends.linears import pack_linears
from prefetch_rag.model.backends.probe import ComputeConfig, choose_compute_config
from prefetch_rag.model.backends.selfcheck import Resuming, check, check_resuming
from prefetch_rag.model.copying import copy_modules, is_fixed
from prefetch_rag.model.hidden_states import watch_hidden_states
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.loading import DTYPES
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.placement import devices_of
from prefetch_rag.model.plain_sequence import PlainSequence

ACCELERATOR_ROW_COST = 0.02


class ModuleBackend(Backend):
    """This back end takes every model. One that fails the self-check runs on the plain path."""

    _plain_attention: str

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._can_record = can_record(model)
        self._graphs: WeakKeyDictionary[KVCache, Graphs] = WeakKeyDictionary()

    @classmethod
    def load(cls, request: LoadRequest) -> Self:
        config = cls.configure(request)
        plain = copy_modules(request.model, request.device, DTYPES[config.dtype])
        backend = cls(copy_modules(plain, request.device, plain.dtype))
        backend.dtype_name, backend.description = config.dtype, str(config)
        backend._plain_attention = request.model.config._attn_implementation
        if request.device.type != "cpu":
            backend.row_cost = ACCELERATOR_ROW_COST
        subject = f"{request.fingerprint} {config} {devices_of(plain)}"
        try:
            backend.tune(config)
            backend.capabilities = measured_once(
                Capabilities, subject, partial(check, plain, backend, request.sample)
            )
        except Exception as error:  # any failure here only means that the model is not for us
            reason = f"the self-check raised {describe(error)}"
            backend.capabilities = Capabilities(plain_reason=reason)
        if backend.capabilities.plain_reason:
            resuming = partial(check_resuming, plain, request.sample)
            backend.capabilities.can_resume = measured_once(Resuming, subject, resuming).is_right
            backend.model = (lent := with_kernel_linears(request, plain)) or plain
            backend.description = f"{config.dtype}, {'compiled' if lent else 'torch'} linears"
        return backend

    @classmethod
    def configure(cls, request: LoadRequest) -> ComputeConfig:
        model, fingerprint, device, dtype, _ = request
        subject = (
            f"{fingerprint} {model.dtype} {dtype} {is_fixed(model)} {device.type} {cpu_identity()}"
        )
        choose = partial(choose_compute_config, model, device, dtype)
        return measured_once(ComputeConfig, subject, choose)

    def tune(self, config: ComputeConfig) -> None:
        name = f"prefetch_rag_{config.attention}"
        AttentionInterface.register(name, partial(attend, kernel=KERNELS[config.attention]))
        self.model.config._attn_implementation = name
        pack_linears(self.model, config.backend)
        watch_hidden_states(self.model)

    def new_cache(self, capacity: int) -> KVCache:
        cache = super().new_cache(capacity)
        if capacity and self._can_record and not self.note:
            for block in cache.blocks:
                block.zero_()
            self._graphs[cache] = Graphs(partial(_forward, self.model), cache)
        return cache

    def free(self, cache: KVCache) -> None:
        for block in cache.blocks if cache in self._graphs else ():
            block.nan_to_num_()  # The next request's graphs would multiply a NaN.
        super().free(cache)

    def forward(self, tokens: list[int], steps: list[Step], shift: int) -> Tensor:
        is_short = steps[0].scored == len(tokens) <= MAX_ROWS and not shift
        if is_short and (graphs := self._graphs.get(steps[0].cache)):
            try:
                return graphs.replay(tokens, steps[0])
            except RuntimeError as error:
                self.note = f"steps were not replayed as graphs: {describe(error)}"
                self._graphs.clear()
        return _forward(self.model, torch.tensor(tokens, device=self.device), steps, shift)

    def plain_sequence(self, reason: str) -> PlainSequence:
        return PlainSequence(
            self.model, self._plain_attention, reason, self.capabilities.can_resume
        )


def _forward(model: Any, ids: Tensor, steps: list[Step], shift: int = 0) -> Tensor:
    positions = torch.cat([step.index for step in steps])[None] + shift
    inputs = {"input_ids": ids[None], "position_ids": positions, "use_cache": False, "steps": steps}
    if not (scored := scored_indices(steps)):
        model.base_model(**inputs)
        return torch.empty(0)
    # `logits_to_keep` is never a count, because Gemma 4 would then drop the other rows before their
    # last layers.
    if len(steps) == 1:  # A graph can hold `arange`, but no copy from the host.
        kept = torch.arange(scored[0], len(ids), device=ids.device)
    else:
        kept = torch.tensor(scored, device=ids.device)
    logits: Tensor = model(**inputs, logits_to_keep=kept).logits[0].float()
    return logits if len(logits) == len(scored) else logits[scored]  # some models score every row
