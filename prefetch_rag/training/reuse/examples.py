"""An example is a context with stored KV in it, and the answers that a full prefill gave."""

from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.model.decoder import decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration.prompts import SamplePrompt
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.calibration.rehearsal import Rehearsal, Stored
from prefetch_rag.reuse.preamble import FIXED_DAY, Preamble
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.training.reuse.prompts import Context

ANSWER_TOKENS = 28
# So many of the teacher's likeliest tokens are scored. All others count as one.
TOP_TOKENS = 64


class Example(NamedTuple):
    """An example can be decoded into its text, so it is never written to a file."""

    ids: list[int]
    """These are the tokens that its prompts share."""
    stored: Stored
    tails: list[tuple[list[int], list[int]]]
    """For each question, this holds the rest of its prompt and the teacher's answer."""
    kv: Tensor
    """The quick fit has corrected it, and its keys are not yet rotated."""
    top_ids: Tensor


class Teacher:
    def __init__(self, model: LoadedModel, quick_fit: QuickFit) -> None:
        self._model = model
        self._rehearsal = Rehearsal(model, quick_fit)
        self._preamble = Preamble(model.runtime, model.encoder)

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
            kv = runtime.rotation.unrotated(sequence.read(0, shared), 0)
        alone = {}
        for text in context.chunks:
            (alone[text],) = yield from self._preamble.prefill_chunks(
                [encoder.encode_text(text)[0]]
            )
        question = " ".join(context.questions)
        sample = SamplePrompt(first, context.chunks, question, context.question_first)
        if not (stored := self._rehearsal.overwrite(kv, sample, alone)).runs:
            return None
        top = torch.stack(scores).topk(min(TOP_TOKENS, len(scores[0]) - 1)).indices
        return Example(first.ids[:shared], stored, tails, kv.to(runtime.dtype), top)
