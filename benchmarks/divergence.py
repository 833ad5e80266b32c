"""How far reused KV moves the model's scores from a full prefill's."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.engine.facade import Engine
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.find import find_question
from prefetch_rag.scheduling.events import Steps

DRAFT_TOKENS = 15


class Measured(NamedTuple):
    kl: float
    first_token_s: float
    repaired: float
    """The share of the stored tokens, by the end of the answer."""


def divergence(engine: Engine, messages: list[Message], question: str, reference: Tensor) -> float:
    """Mean KL in nats a token, along the greedy answer whose logits are `reference`."""
    return measure(engine, messages, question, reference).kl


def measure(engine: Engine, messages: list[Message], question: str, reference: Tensor) -> Measured:
    answer = reference.argmax(-1).tolist()
    ours, *costs = engine.runtime.worker.run(_score(engine, messages, question, answer))
    return Measured(kl(reference, ours), *costs)


def kl(reference: Tensor, logits: Tensor) -> float:
    expected, actual = (each.cpu().float().log_softmax(-1) for each in (reference, logits))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def _score(
    engine: Engine, messages: list[Message], question: str, answer: list[int]
) -> Steps[tuple[Tensor, float, float]]:
    began = time.perf_counter()
    prompt, reader = engine.encoder.encode(messages), engine.reader
    chunks = reader.find(prompt, None, None)
    with engine.runtime.tuned_sequence() as sequence:
        asked = find_question(prompt, chunks, [question])
        reading = yield from reader.read(sequence, prompt, chunks, asked, [])
        late = reader.late_repair()
        late.begin(reading.staleness, reading.prefix)
        decoder = _Foreseeing(sequence, prompt.ids, reading.logits, drafts=False)
        decoder.whole = prompt.ids + answer
        yield from late.before_token(decoder, len(answer), is_first=True)
        rows, seconds = [decoder.logits], time.perf_counter() - began
        for token in answer[:-1]:
            yield from decoder.advance(token, len(answer) - len(rows))
            yield from late.before_token(decoder, len(answer) - len(rows), is_first=False)
            rows.append(decoder.logits)
    stored = len(reading.repaired) + len(reading.staleness.errors)
    return torch.stack(rows), seconds, 1 - len(late.staleness.errors) / stored if stored else 1


class _Foreseeing(Decoder):
    """Drafts from the answer that it will be fed, which saves steps and changes no score."""

    whole: list[int]

    def draft(self, limit: int, likely: list[int]) -> list[int]:
        return self.whole[len(self.ids) :][: min(limit, DRAFT_TOKENS)]
