"""How far reused KV moves the model's scores from a full prefill's."""

import time

import torch
from torch import Tensor

from prefetch_rag.engine import Engine
from prefetch_rag.events import Steps
from prefetch_rag.model.prompt import Message
from prefetch_rag.reuse.find import find_question


def divergence(engine: Engine, messages: list[Message], question: str, reference: Tensor) -> float:
    """Mean KL in nats a token, along the greedy answer whose logits are `reference`."""
    return timed_divergence(engine, messages, question, reference)[0]


def timed_divergence(
    engine: Engine, messages: list[Message], question: str, reference: Tensor
) -> tuple[float, float]:
    """The same, and the seconds until the first token's scores."""
    answer = reference.argmax(-1).tolist()
    ours, seconds = engine.runtime.worker.run(_score(engine, messages, question, answer))
    expected, actual = reference.float().log_softmax(-1), ours.cpu().log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean()), seconds


def _score(
    engine: Engine, messages: list[Message], question: str, answer: list[int]
) -> Steps[tuple[Tensor, float]]:
    began = time.perf_counter()
    prompt, reader = engine.writer.write(messages), engine.reader
    chunks = reader.find(prompt, None, None)
    with engine.runtime.tuned_sequence() as sequence:
        asked = find_question(prompt, chunks, [question])
        logits = [(yield from reader.read(sequence, prompt, chunks, asked, [], 0)).logits[None]]
        seconds = time.perf_counter() - began
        if fed := answer[:-1]:
            start = len(prompt.ids)
            logits.append(sequence.step(fed, list(range(start, start + len(fed))), len(fed)))
    return torch.cat(logits), seconds
