"""Keeping every LLM call that a pipeline makes, with the scores of its tokens."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import Tensor

from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.text.chat import Chat, with_kwargs
from prefetch_rag.model.text.shape import Shape


@dataclass
class Call:
    chat: Chat
    shape: Shape | None
    lead_s: float
    """What the pipeline spent before it, on retrieval and the prompt."""
    chunks: list[Chunk]
    answer: Answer
    tokens: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


@contextmanager
def recorded() -> Iterator[list[Call]]:
    """The calls that are made meanwhile, one at a time.

    Before each, and off its clock, the chunks just retrieved are stored and dropped from memory.
    So a run builds only what it uses, and every call reads its KV from files.
    """
    calls: list[Call] = []
    answer, pick, since = Engine.answer, Sampler.pick, time.perf_counter()

    def answering(
        engine: Engine, chat: Chat, decoding: Any, source: Source | None, shape: Shape | None = None
    ) -> Answer:
        lead_s = time.perf_counter() - since
        chat = with_kwargs(chat, decoding.chat_template_kwargs)
        if chunks := source.retrieved.latest() if source and source.retrieved else []:
            engine.prebuild(chunks)
            engine.unload_chunks()
        calls.append(
            Call(chat, shape, lead_s, chunks, answer(engine, chat, decoding, source, shape))
        )
        return calls[-1].answer

    def picking(sampler: Sampler, logits: Tensor, ids: list[int]) -> int:
        nonlocal since
        calls[-1].tokens.append(token := pick(sampler, logits, ids))
        calls[-1].logits.append(logits)
        since = time.perf_counter()
        return token

    with patch.object(Engine, "answer", answering), patch.object(Sampler, "pick", picking):
        yield calls
