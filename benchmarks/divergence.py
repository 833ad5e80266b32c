"""How far reused KV moves the model's scores from a full prefill's."""

from collections.abc import Sequence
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

DRAFT_TOKENS = 15


class Scorer:
    """A variant of an engine that keeps each token's scores, and can be made to give an answer."""

    def __init__(self, engine: Engine, **settings: Any) -> None:
        self._rows: list[Tensor] = []
        self._forced: list[int] = []
        rows, forced = self._rows, self._forced

        class Forcing(Sampler):
            def pick(self, logits: Tensor, ids: list[int]) -> int:
                rows.append(logits)
                return forced[len(rows) - 1] if forced else super().pick(logits, ids)

        class Foreseeing(Drafter):
            """That saves steps, and changes no score."""

            def draft(self, limit: int, likely: Sequence[int], row_cost: float) -> list[int]:
                coming = forced[len(rows) :][: min(limit, DRAFT_TOKENS)]
                return coming if forced else super().draft(limit, likely, row_cost)

        self.engine = engine.variant(Components(sampler=Forcing, drafter=Foreseeing), **settings)

    def scores(
        self, messages: list[Message], question: str, tokens: int, forced: Sequence[int] = ()
    ) -> tuple[Tensor, Report]:
        self._rows[:], self._forced[:] = [], forced
        (retrieved := RecentRetrievals()).record(question, [])
        decoding = Decoding(max_new_tokens=tokens)
        answer = self.engine.answer(messages, decoding, Source(None, retrieved))
        "".join(answer.stream())
        return torch.stack(self._rows).cpu(), answer.report

    def divergence(
        self, messages: list[Message], question: str, reference: Tensor
    ) -> tuple[float, Report]:
        """Along the greedy answer whose logits are `reference`."""
        answer = reference.argmax(-1).tolist()
        logits, report = self.scores(messages, question, len(answer), answer)
        return kl(reference, logits), report


def divergence(engine: Engine, messages: list[Message], question: str, reference: Tensor) -> float:
    return Scorer(engine).divergence(messages, question, reference)[0]


def kl(reference: Tensor, logits: Tensor) -> float:
    """The mean, in nats a token."""
    expected, actual = (each.cpu().float().log_softmax(-1) for each in (reference, logits))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())
