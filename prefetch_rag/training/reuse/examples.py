"""The teacher's part: a context read in full, the same from stored KV, and the full answers."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from prefetch_rag.model.decoder import decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration.drift import Drift, offset_features
from prefetch_rag.reuse.matching.spans import StoredRun, matching_runs
from prefetch_rag.reuse.preamble import FIXED_DAY, Preamble
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import TensorFile, read_tensor_file, write_tensor_file
from prefetch_rag.training.reuse.prompts import Context

ANSWER_TOKENS = 28
# The teacher's likeliest tokens. All others count as one.
TOP_TOKENS = 64


class Example(NamedTuple):
    ids: list[int]
    """What its prompts share."""
    runs: list[StoredRun]
    question_first: bool
    questions: list[str]
    tails: list[tuple[list[int], list[int]]]
    """For each question, the rest of its prompt, and the teacher's answer."""
    true: Tensor
    stored: Tensor
    """With drift correction. Both have their keys before rotation."""
    top_ids: Tensor
    top_log_probabilities: Tensor

    def save(self, path: Path) -> None:
        fields = self._asdict()
        tensors = {name: each for name, each in fields.items() if isinstance(each, Tensor)}
        metadata = {name: json.dumps(each) for name, each in fields.items() if name not in tensors}
        write_tensor_file(path, TensorFile(tensors, metadata))

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        """Raises `MissError`."""
        tensors, metadata = read_tensor_file(path)
        fields = {name: json.loads(each) for name, each in metadata.items()}
        fields["runs"] = [StoredRun(*run) for run in fields["runs"]]
        fields |= {name: each.to(device) for name, each in tensors.items()}
        return cls(**fields)


class Teacher:
    def __init__(self, model: LoadedModel, drift: Drift) -> None:
        self._model = model
        self._drift = drift
        self._preamble = Preamble(model.runtime, model.encoder)
        self._read: dict[str, Tensor] = {}

    def example(self, context: Context) -> Example | None:
        """Nothing if the model's window is too short for it."""
        texts = ["".join(message.content for message in chat) + "." * 200 for chat in context.chats]
        longest = max(len(self._model.encoder.encode_text(text)[0]) for text in texts)
        if longest + ANSWER_TOKENS > self._preamble.max_chunk_tokens:
            return None
        return self._model.runtime.worker.run(self._teach(context))

    def _teach(self, context: Context) -> Steps[Example | None]:
        runtime, encoder = self._model.runtime, self._model.encoder
        assert runtime.rotation
        prompts = [encoder.encode(chat, FIXED_DAY) for chat in context.chats]
        first = prompts[0]
        shared = min(min(shared_length(first.ids, it.ids), len(it.ids) - 1) for it in prompts)
        scores: list[Tensor] = []
        tails = []
        with runtime.tuned_sequence() as sequence:
            for number, prompt in enumerate(prompts):
                answer = yield from decode_greedily(
                    sequence,
                    prompt.ids,
                    self._model.end_tokens,
                    ANSWER_TOKENS,
                    lambda decoder: scores.append(decoder.logits),
                    start=shared if number else 0,
                )
                tails.append((prompt.ids[shared:], answer))
            true = runtime.rotation.unrotated(sequence.kv[..., :shared, :], 0)

        stored, runs, end = true.clone(), [], 0
        self._read = {text: kv for text, kv in self._read.items() if text in context.chunks}
        for order, text in enumerate(context.chunks):
            if (start := first.text.find(text, end)) < 0:  # the template has rewritten it
                continue
            end, (ids, ends) = start + len(text), encoder.encode_text(text)
            if text not in self._read:
                (kv,) = yield from self._preamble.prefill_chunks([ids])
                self._read[text] = self._drift.fold(kv)
            kv = self._read[text]
            if (shifts := self._drift.shifts(order, context.question_first)) is not None:
                kv = kv + (offset_features(range(len(ids))) @ shifts).to(kv)
            for at, row, length in matching_runs(first, start, ids, ends):
                if (length := min(length, shared - at)) > 0:
                    stored[..., at : at + length, :] = kv[..., row : row + length, :]
                    runs.append(StoredRun(at, row, length, order))
        if not runs:
            return None
        top = torch.stack(scores).log_softmax(-1).topk(min(TOP_TOKENS, len(scores[0]) - 1))
        # They are compared with a student's, so they are rounded no more than the model's own.
        true, stored = (each.to(runtime.dtype) for each in (true, stored))
        asked = context.question_first, context.questions, tails
        return Example(first.ids[:shared], runs, *asked, true, stored, top.indices, top.values)
