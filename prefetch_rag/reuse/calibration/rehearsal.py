"""A rehearsal puts stored KV into a prompt that was read in full, so the two can be compared."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.decoder import decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, offset_features
from prefetch_rag.reuse.calibration.regression import sample_prompt
from prefetch_rag.reuse.matching.spans import StoredRun, matching_runs
from prefetch_rag.reuse.preamble import Preamble
from prefetch_rag.reuse.repair.policy import Candidates, choose_repairs
from prefetch_rag.reuse.repair.query_guided import query_guided
from prefetch_rag.samples.topics import sample_topics
from prefetch_rag.scheduling.events import Steps

# A rehearsal repairs a low share, at which the errors of stored KV show best.
REPAIR_SHARE = 0.15
# The noise is measured on so many topics, with two questions each.
TOPICS, PASSAGES, ANSWER_TOKENS = 3, 4, 24
# It is the standard deviation of the changes in the scores of so many of the best tokens.
TOP_TOKENS = 8


class Stored(NamedTuple):
    runs: list[StoredRun]
    stale: list[int]
    """These positions hold stored KV that repair would leave."""

    def computed(self, length: int) -> list[int]:
        """Return the rows that are computed over stored KV: repairs, and text outside chunks."""
        return sorted(set(range(self.runs[0].position, length)).difference(self.stale))


class Rehearsal:
    def __init__(self, model: LoadedModel, quick_fit: QuickFit) -> None:
        self.preamble = Preamble(model.runtime, model.encoder)
        self._model = model
        self._quick_fit = quick_fit
        self._read: dict[str, Tensor] = {}

    def overwrite(
        self, kv: Tensor, prompt: Prompt, chunks: Sequence[str], question: str, is_first: bool
    ) -> Steps[Stored]:
        """Write the chunks' stored KV over a prompt's `kv`, whose keys must not be rotated."""
        encoder, runs, end = self._model.encoder, [], 0
        self._read = {text: own for text, own in self._read.items() if text in chunks}
        for order, text in enumerate(chunks):
            if (start := prompt.text.find(text, end)) < 0:  # the template has rewritten it
                continue
            end, (ids, ends) = start + len(text), encoder.encode_text(text)
            if text not in self._read:
                (own,) = yield from self.preamble.prefill_chunks([ids])
                self._read[text] = self._quick_fit.fold(own)
            own = self._read[text]
            if (shifts := self._quick_fit.shifts(order, is_first)) is not None:
                own = own + (offset_features(range(len(ids))) @ shifts).to(own)
            for at, row, length in matching_runs(prompt, start, ids, ends):
                if (length := min(length, kv.shape[3] - at)) > 0:
                    kv[..., at : at + length, :] = own[..., row : row + length, :]
                    runs.append(StoredRun(at, row, length, order))
        places = [run.positions for run in runs]
        candidates = Candidates(encoder, prompt.ids, places, question)
        repairs = choose_repairs(query_guided, candidates, REPAIR_SHARE)
        return Stored(runs, sorted(set[int]().union(*places).difference(repairs)))

    def noise(self) -> Steps[float | None]:
        """Return how far stored KV moves the best tokens' scores against each other, in nats.

        This predicts the model's KL, which would take many more prompts to measure directly.
        """
        found = []
        for number, topic in enumerate(sample_topics()[:TOPICS]):
            for turn, question in enumerate(topic["questions"], start=2 * number):
                passages = topic["passages"][:PASSAGES]
                sample = sample_prompt(self._model.encoder, self.preamble, turn, question, passages)
                if sample and len(sample[0].ids) + ANSWER_TOKENS < self.preamble.max_chunk_tokens:
                    found += yield from self._deviations(*sample, question)
        return fmean(found) if found else None

    def _deviations(
        self, prompt: Prompt, passages: list[str], is_first: bool, question: str
    ) -> Steps[list[float]]:
        runtime, length, rows = self._model.runtime, len(prompt.ids), list[Tensor]()
        assert runtime.rotation
        with runtime.tuned_sequence() as sequence:
            answer = yield from decode_greedily(
                sequence,
                prompt.ids,
                self._model.end_tokens,
                ANSWER_TOKENS,
                lambda decoder: rows.append(decoder.logits),
            )
            kv = runtime.rotation.unrotated(sequence.read(0, length - 1), 0)
            stored = yield from self.overwrite(kv, prompt, passages, question, is_first)
            if not stored.runs:
                return []
            runtime.rotation.rotate_(kv[:, 0], *runtime.rotation.tables(torch.arange(length - 1)))
            sequence.write(kv.to(runtime.dtype))
            ids = prompt.ids + answer[:-1]
            again = yield from sequence.compute(ids, stored.computed(len(ids)), keep=len(answer))
        best = torch.stack(rows).float().topk(TOP_TOKENS)
        changes = torch.stack(list(again)).float().gather(1, best.indices) - best.values
        deviations: list[float] = changes.std(1).tolist()
        return deviations
