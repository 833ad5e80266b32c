"""An example is a context with stored KV in it, and the answers that a full prefill gave."""

from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.decoder import decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, offset_features
from prefetch_rag.reuse.matching.spans import StoredRun, matching_runs
from prefetch_rag.reuse.preamble import FIXED_DAY, Preamble
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.reuse.repair.policy import Candidates, choose_repairs
from prefetch_rag.reuse.repair.query_guided import query_guided
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.training.reuse.prompts import Context

ANSWER_TOKENS = 28
# The codec is fitted at a low share, where its errors matter most.
REPAIR_SHARE = 0.15
# So many of the teacher's likeliest tokens are scored. All others count as one.
TOP_TOKENS = 64


class Example(NamedTuple):
    """An example can be decoded into its text, so it is never written to a file."""

    ids: list[int]
    """These are the tokens that its prompts share."""
    runs: list[StoredRun]
    stale: list[int]
    """These positions hold stored KV that repair would leave."""
    tails: list[tuple[list[int], list[int]]]
    """For each question, this holds the rest of its prompt and the teacher's answer."""
    kv: Tensor
    """The quick fit has corrected it, and its keys are not yet rotated."""
    top_ids: Tensor

    def computed(self) -> list[int]:
        """Return the rows that are computed over stored KV: repairs, and text between chunks."""
        return sorted(set(range(self.runs[0].position, len(self.ids))).difference(self.stale))


class Teacher:
    def __init__(self, model: LoadedModel, quick_fit: QuickFit) -> None:
        self._model = model
        self._quick_fit = quick_fit
        self._preamble = Preamble(model.runtime, model.encoder)
        self._read: dict[str, Tensor] = {}

    def example(self, context: Context) -> Example | None:
        """Return the example, or None if the model's window is too short for it."""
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
            stored = runtime.rotation.unrotated(sequence.read(0, shared), 0)

        runs, end = [], 0
        self._read = {text: kv for text, kv in self._read.items() if text in context.chunks}
        for order, text in enumerate(context.chunks):
            if (start := first.text.find(text, end)) < 0:  # the template has rewritten it
                continue
            end, (ids, ends) = start + len(text), encoder.encode_text(text)
            if text not in self._read:
                (kv,) = yield from self._preamble.prefill_chunks([ids])
                self._read[text] = self._quick_fit.fold(kv)
            kv = self._read[text]
            if (shifts := self._quick_fit.shifts(order, context.question_first)) is not None:
                kv = kv + (offset_features(range(len(ids))) @ shifts).to(kv)
            for at, row, length in matching_runs(first, start, ids, ends):
                if (length := min(length, shared - at)) > 0:
                    stored[..., at : at + length, :] = kv[..., row : row + length, :]
                    runs.append(StoredRun(at, row, length, order))
        if not runs:
            return None
        top = torch.stack(scores).topk(min(TOP_TOKENS, len(scores[0]) - 1)).indices
        ids, places = first.ids[:shared], [run.positions for run in runs]
        candidates = Candidates(encoder, ids, places, " ".join(context.questions))
        repairs = choose_repairs(query_guided, candidates, REPAIR_SHARE)
        stale = sorted(set[int]().union(*places).difference(repairs))
        return Example(ids, runs, stale, tails, stored.to(runtime.dtype), top)
