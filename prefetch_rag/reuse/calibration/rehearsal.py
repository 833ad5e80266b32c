"""A rehearsal puts stored KV into a prompt that was read in full, so the two can be compared."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.decoder import decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.calibration.prompts import SamplePrompt
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, offset_features
from prefetch_rag.reuse.matching.spans import StoredRun, matching_runs
from prefetch_rag.reuse.repair.policy import Candidates, choose_repairs
from prefetch_rag.reuse.repair.query_guided import query_guided
from prefetch_rag.scheduling.events import Steps

# A rehearsal repairs a low share, at which the errors of stored KV show best.
REPAIR_SHARE = 0.15
ANSWER_TOKENS = 20
# The noise is the standard deviation of the changes in the scores of so many of the best tokens.
TOP_TOKENS = 8


class Stored(NamedTuple):
    runs: list[StoredRun]
    stale: list[int]
    """These positions hold stored KV that repair would leave."""

    def computed(self, length: int) -> list[int]:
        """Return the rows that are computed over stored KV: repairs, and text outside chunks."""
        return sorted(set(range(self.runs[0].position, length)).difference(self.stale))


def stored_runs(
    encoder: PromptEncoder, prompt: Prompt, chunks: Sequence[str], length: int
) -> list[StoredRun]:
    """Return where the chunks' own tokens stand among the first `length` of the prompt."""
    runs, end = [], 0
    for order, text in enumerate(chunks):
        if (start := prompt.text.find(text, end)) < 0:  # the template has rewritten it
            continue
        end = start + len(text)
        for at, row, count in matching_runs(prompt, start, *encoder.encode_text(text)):
            if at < length:
                runs.append(StoredRun(at, row, min(count, length - at), order))
    return runs


class Rehearsal:
    def __init__(self, model: LoadedModel, quick_fit: QuickFit) -> None:
        self._model = model
        self._quick_fit = quick_fit

    def overwrite(self, kv: Tensor, sample: SamplePrompt, alone: Mapping[str, Tensor]) -> Stored:
        """Write stored KV over a prompt's `kv`, whose keys must not be rotated.

        `alone` holds each passage's KV as a build reads it.
        """
        encoder, (prompt, passages, question, is_first) = self._model.encoder, sample
        runs = stored_runs(encoder, prompt, passages, kv.shape[3])
        for at, row, length, order in runs:
            own = self._quick_fit.fold(alone[passages[order]][..., row : row + length, :].float())
            if (shifts := self._quick_fit.shifts(order, is_first)) is not None:
                own = own + (offset_features(range(row, row + length)) @ shifts).to(own)
            kv[..., at : at + length, :] = own
        places = [run.positions for run in runs]
        candidates = Candidates(encoder, prompt.ids, places, question)
        repairs = choose_repairs(query_guided, candidates, REPAIR_SHARE) if runs else []
        return Stored(runs, sorted(set[int]().union(*places).difference(repairs)))

    def deviations(
        self, sequence: TunedSequence, sample: SamplePrompt, alone: Mapping[str, Tensor]
    ) -> Steps[list[float]]:
        """Return how far stored KV moves the best scores apart, at each token of an answer.

        The sequence holds the prompt. The model's noise is measured by these, in nats. It predicts
        the KL, which would take many more prompts to measure directly.
        """
        runtime, ids, rows = self._model.runtime, sample.prompt.ids, list[Tensor]()
        assert runtime.rotation
        answer = yield from decode_greedily(
            sequence,
            ids,
            self._model.end_tokens,
            ANSWER_TOKENS,
            lambda decoder: rows.append(decoder.logits.clone()),
            start=len(ids) - 1,
        )
        kv = runtime.rotation.unrotated(sequence.read(0, len(ids) - 1), 0)
        if not (stored := self.overwrite(kv, sample, alone)).runs:
            return []
        runtime.rotation.rotate_(kv[:, 0], *runtime.rotation.tables(torch.arange(len(ids) - 1)))
        sequence.write(kv.to(runtime.dtype))
        ids = ids + answer[:-1]
        again = yield from sequence.compute(ids, stored.computed(len(ids)), keep=len(answer))
        best = torch.stack(rows).float().topk(TOP_TOKENS)
        changes = torch.stack(list(again)).float().gather(1, best.indices) - best.values
        deviations: list[float] = changes.std(1).tolist()
        return deviations
