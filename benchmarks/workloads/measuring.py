"""One dialogue through each of our arms, and its prompts through the peers."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from benchmarks.divergence import kl
from benchmarks.scoring import contains_gold, f1
from benchmarks.workloads.pipelines import Dialogue, Llms
from benchmarks.workloads.recording import Call, recorded
from prefetch_rag import verify
from prefetch_rag.cli.stock import Stock
from prefetch_rag.config import Decoding
from prefetch_rag.engine.facade import Engine
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.scheduling.events import Steps


class Times(NamedTuple):
    first_token_s: float
    total_s: float


class Turn(BaseModel):
    """A question, which may take several calls. The last one's answer is judged."""

    arm: str
    prompt_tokens: int
    computed_tokens: int
    stored_tokens: int
    repaired_tokens: int
    kl: float
    text: str
    full_text: str
    score: float
    full_score: float
    is_gold: bool
    """The scores say whether the answer holds the gold, and are otherwise F1."""
    is_supported: bool
    """The verifier's verdict."""
    ours: Times
    off: Times
    stock: Times | None


@dataclass
class Peers:
    off: Engine
    model: LoadedModel
    """It shares that engine's runtime."""
    stock: Stock
    decoding: Decoding

    def full_prefill(self, chat: Chat, calls: list[Call]) -> tuple[str, Times, list[float]]:
        """The answer with `reuse="off"`, and the KL of each of our calls along its own answer."""
        with recorded() as own:
            text = "".join(self.off.answer(chat, self.decoding, None, calls[0].shape).stream())
        ids, kls = self.model.encoder.encode(chat).ids, []
        for call in calls:
            logits = self.model.runtime.worker.run(self._scores(ids, call.tokens))
            if not kl(own[0].logits[0], logits[0]) < 1e-3:
                raise RuntimeError("the full prefill's KV is no longer in the spare buffer")
            kls.append(kl(logits, torch.stack(call.logits)))
        return text, _times(own[0]), kls

    def _scores(self, ids: list[int], answer: list[int]) -> Steps[Tensor]:
        whole = ids + answer[:-1]
        with self.model.runtime.tuned_sequence() as last_used:
            return (
                yield from last_used.compute(whole, range(len(ids) - 1, len(whole)), len(answer))
            )

    def stock_times(self, call: Call) -> Times:
        """Stock cannot be made to call a tool, so there it writes as many tokens as we did."""
        limit = (
            len(call.tokens) if call.shape and call.shape.forced else self.decoding.max_new_tokens
        )
        timed = self.stock.go_on(
            self.model.encoder.encode(call.chat).ids, limit, time.perf_counter()
        )
        return Times(timed.first_token_s or 0, timed.total_s)


def measure(
    dialogue: Dialogue, arms: dict[str, Llms], peers: Peers, times_stock: bool
) -> Iterator[Turn]:
    """Arms whose prompts for a question are the same share the peers' answers."""
    asks = {name: dialogue.start(llms) for name, llms in arms.items()}
    judge = contains_gold if dialogue.has_short_answers else f1
    for question in dialogue.questions:
        texts, calls = {}, {}
        for name, ask in asks.items():
            with recorded() as calls[name]:
                texts[name] = ask(question.text)
        everyone = [call for own in calls.values() for call in own]
        full, off, stock, kls = {}, {}, {}, dict[int, float]()
        for key, chat in {repr(call.chat): call.chat for call in everyone}.items():
            alike = [call for call in everyone if repr(call.chat) == key]
            full[key], off[key], found = peers.full_prefill(chat, alike)
            kls |= dict(zip(map(id, alike), found, strict=True))
        if times_stock:
            stock = {repr(it.chat): peers.stock_times(it) for it in next(iter(calls.values()))}
        for name, own in calls.items():
            keys, reports = [repr(it.chat) for it in own], [it.answer.report for it in own]
            lead_s, full_text = sum(call.lead_s for call in own), full[keys[-1]].strip()
            sources = [chunk.text for chunk in own[-1].chunks]
            yield Turn(
                arm=name,
                prompt_tokens=sum(it.prompt_tokens for it in reports),
                computed_tokens=sum(it.prompt_tokens - it.reused_tokens for it in reports),
                stored_tokens=sum(_stored_tokens(peers.model, call) for call in own),
                repaired_tokens=sum(it.repaired_tokens for it in reports),
                kl=kls[id(own[-1])],
                text=texts[name].strip(),
                full_text=full_text,
                score=judge(texts[name], question.answers),
                full_score=judge(full_text, question.answers),
                is_gold=dialogue.has_short_answers,
                is_supported=verify(texts[name], sources, question.text).supported,
                ours=_joined(lead_s, list(map(_times, own))),
                off=_joined(lead_s, [off[key] for key in keys]),
                stock=_joined(lead_s, [stock[it] for it in keys]) if {*keys} <= {*stock} else None,
            )


def _stored_tokens(model: LoadedModel, call: Call) -> int:
    """Of the chunks that were retrieved for this call."""
    text = model.encoder.encode(call.chat).text
    return sum(len(model.encoder.encode_text(it.text)[0]) for it in call.chunks if it.text in text)


def _times(call: Call) -> Times:
    return Times(call.answer.report.ttft_s or 0, call.answer.report.total_s)


def _joined(lead_s: float, calls: list[Times]) -> Times:
    before = lead_s + sum(each.total_s for each in calls[:-1])
    return Times(before + calls[-1].first_token_s, before + calls[-1].total_s)
