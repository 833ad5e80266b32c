"""This module measures how far reused KV moves the model's scores from a full prefill's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from prefetch_rag.config import Decoding
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source
from prefetch_rag.model.drafts import Drafter
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reporting.report import Report
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals

DRAFT_TOKENS = 8


@dataclass
class Call:
    seed: int
    """A greedy call does not use its seed, so the seed can name the call."""
    forced: Sequence[int]
    rows: list[Tensor] = field(default_factory=list)

    def logits(self) -> Tensor:
        return torch.stack(self.rows).cpu()


class Recording:
    """These components keep each token's scores, and can make a call give a chosen answer."""

    def __init__(self) -> None:
        calls = self._calls = dict[int | None, Call]()
        self._seeds = count()

        class Forcing(Sampler):
            is_greedy = False  # it needs the true logit of every token

            def __init__(self, decoding: Decoding, *others: Any) -> None:
                super().__init__(decoding, *others)
                self._call = calls[decoding.seed]

            def pick(self, logits: Tensor, ids: list[int]) -> int:
                rows, forced = self._call.rows, self._call.forced
                rows.append(logits)
                return forced[len(rows) - 1] if forced else super().pick(logits, ids)

        class Foreseeing(Drafter):
            """This drafts the forced answer, which saves steps and changes no score."""

            def draft(self, limit: int, likely: Sequence[int], row_cost: float) -> list[int]:
                for call in list(calls.values()):
                    if call.forced:
                        return list(call.forced[len(call.rows) :][: min(limit, DRAFT_TOKENS)])
                return super().draft(limit, likely, row_cost)

        self.components = Components(sampler=Forcing, drafter=Foreseeing)

    @contextmanager
    def call(self, forced: Sequence[int] = ()) -> Iterator[Call]:
        """Yield a recording, whose seed the LLM's call must pass.

        A forced answer must run alone.
        """
        call = Call(next(self._seeds), forced)
        self._calls[call.seed] = call
        try:
            yield call
        finally:
            del self._calls[call.seed]


class Scorer:
    """This is a variant of an engine whose calls are recorded."""

    def __init__(self, engine: Engine, **settings: Any) -> None:
        self._recording = Recording()
        self.engine = engine.variant(self._recording.components, **settings)

    def scores(
        self, messages: list[Message], question: str, tokens: int, forced: Sequence[int] = ()
    ) -> tuple[Tensor, Report]:
        (retrieved := RecentRetrievals()).record(question, [])
        with self._recording.call(forced) as call:
            decoding = Decoding(max_new_tokens=tokens, seed=call.seed)
            answer = self.engine.answer(messages, decoding, Source(None, retrieved))
            "".join(answer.stream())
        return call.logits(), answer.report

    def divergence(
        self, messages: list[Message], question: str, reference: Tensor
    ) -> tuple[float, Report]:
        """Return the KL along the greedy answer whose logits are `reference`."""
        answer = reference.argmax(-1).tolist()
        logits, report = self.scores(messages, question, len(answer), answer)
        return kl(reference, logits), report


def divergence(engine: Engine, messages: list[Message], question: str, reference: Tensor) -> float:
    return Scorer(engine).divergence(messages, question, reference)[0]


def kl(reference: Tensor, logits: Tensor) -> float:
    """Return the mean KL, in nats a token."""
    expected, actual = (each.cpu().float().log_softmax(-1) for each in (reference, logits))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())
