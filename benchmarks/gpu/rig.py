"""The engine's own back end, scheduler, transfers and decoder, without its store and settings."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.models import make_ids, make_tokenizer
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.model.backends.probe import ComputeConfig
from prefetch_rag.model.backends.selfcheck import check
from prefetch_rag.model.copy_stream import pinned
from prefetch_rag.model.copying import copy_modules
from prefetch_rag.model.decoder import Decoder, Drafting
from prefetch_rag.model.kv_pool import SequencePool
from prefetch_rag.model.kv_transfer import KVTransfer, transfer_by_layer
from prefetch_rag.model.sequence import TunedSequence, step_together
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.calibration.quick_fit import offset_features
from prefetch_rag.reuse.repair.policy import Candidates, choose_repairs
from prefetch_rag.reuse.repair.query_guided import query_guided
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.scheduling.scheduler import Scheduler
from prefetch_rag.scheduling.worker import Priority, Worker
from prefetch_rag.store.codecs import CODECS

OPENING, QUESTION = make_ids(30, seed=-1), make_ids(20, seed=-2)
REPAIR_SHARE = 0.15


class Stored(NamedTuple):
    ids: list[int]
    codec: str
    tensors: dict[str, Tensor]


class Written(NamedTuple):
    tokens: list[int]
    ticks: list[float]


def prompt_of(chunks: Sequence[Stored]) -> list[int]:
    return [*OPENING, *(id for each in chunks for id in each.ids), *QUESTION]


class Rig:
    def __init__(self, model: Any, device: torch.device, attention: str = "fused") -> None:
        self.backend = ModuleBackend(copy_modules(model, device, model.dtype))
        self.backend.tune(ComputeConfig(str(model.dtype), attention=attention))
        self.backend.capabilities = found = check(model, self.backend, make_ids(24, seed=0))
        if reason := found.plain_reason or found.fixed_reason:
            raise RuntimeError(f"the self-check failed: {reason}")
        self.rotation = found.rotation(self.backend.model)
        self._encoder = PromptEncoder(make_tokenizer(), found.tuned_length)
        self._worker = Worker(
            Scheduler(device.type == "cpu"), step_together, torch.inference_mode()
        )
        self._pool = SequencePool(self.backend, self._worker.should_preempt)

    def store(self, ids: list[int], codec: str = "int8") -> Stored:
        """In host memory, as the chunk cache holds an entry."""
        sequence, whole = TunedSequence(self.backend), OPENING + ids
        sequence.step(whole, list(range(len(whole))), keep=0)
        kv = self.rotation.unrotated(sequence.kv[..., len(OPENING) : len(whole), :], len(OPENING))
        tensors = CODECS[codec].encode(kv, None).items()
        return Stored(ids, codec, {name: pinned(it.cpu(), kv.device) for name, it in tensors})

    def load(self, sequence: TunedSequence, chunks: Sequence[Stored]) -> list[range]:
        """With a quick fit of zeros, which costs what any does."""
        sequence.reserve(len(prompt_of(chunks)))
        places, transfers = list[range](), []
        with sequence.copy_stream.aside():
            for ids, codec, tensors in chunks:
                at = places[-1].stop if places else len(OPENING)
                places.append(range(at, at + len(ids)))
                target, features = (
                    sequence.kv[..., at : at + len(ids), :],
                    offset_features(range(len(ids))),
                )
                shifts = torch.zeros(*target.shape[:3], features.shape[1], target.shape[4])
                tables = self.rotation.tables(torch.arange(at, at + len(ids)))
                stored = tensors, CODECS[codec].decode, slice(0, len(ids))
                transfers.append(KVTransfer(*stored, target, features, shifts, *tables))
            transfer_by_layer(transfers, self.rotation, sequence.copy_stream)
        return places

    def answer(
        self, calls: Sequence[Sequence[Stored]], tokens: int, share: float = REPAIR_SHARE
    ) -> list[Written]:
        """All at once, greedily and without drafts: random weights would only repeat themselves."""
        jobs = [
            self._worker.submit(self._write(it, tokens, share), Priority.ANSWER) for it in calls
        ]
        return [job.result() for job in jobs]

    def _write(self, chunks: Sequence[Stored], tokens: int, share: float) -> Steps[Written]:
        if self.backend.device.type == "cuda":  # as the runtime does on its thread
            torch.cuda.set_device(self.backend.device)
        ids, written = prompt_of(chunks), Written([], [])
        with self._pool.borrow(len(ids) + tokens) as sequence:
            places = self.load(sequence, chunks)
            candidates = Candidates(
                self._encoder, ids, places, self._encoder.backend.decode(QUESTION)
            )
            stale = (
                set[int]()
                .union(*places)
                .difference(choose_repairs(query_guided, candidates, share))
            )
            logits = yield from sequence.compute(ids, sorted(set(range(len(ids))) - stale), keep=1)
            decoder = Decoder(sequence, ids, logits[0], Drafting(is_on=False))
            while True:
                _ = decoder.entropy  # the engine reads it for every token
                written.tokens.append(int(decoder.logits.argmax()))
                written.ticks.append(time.perf_counter())
                if sequence.note:
                    raise RuntimeError(sequence.note)
                if len(written.tokens) == tokens:
                    return written
                yield from decoder.advance(written.tokens[-1], tokens)
