"""This module pairs each of our answers with the answer after a full prefill."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel
from torch import Tensor

from benchmarks.divergence import kl
from benchmarks.pipeline import WORK
from benchmarks.workloads.arm import MAX_NEW_TOKENS, Reply, ScoringArm
from benchmarks.workloads.prompts import CHAT_SYSTEM, Group, Messages, Prompt
from prefetch_rag import verify
from prefetch_rag.chunk import content_hash
from prefetch_rag.reporting.scoring import contains_gold
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.store.tensor_file import (
    MissError,
    TensorFile,
    read_tensor_file,
    write_tensor_file,
)


class Judged(BaseModel):
    question: str
    template: str
    text: str
    full_text: str
    is_right: bool | None
    is_full_right: bool | None
    """Both are None where the question has no short gold answer."""
    kl: float
    compared_tokens: int
    """The KL is the mean over so many tokens: up to the first at which the answers part."""
    prompt_tokens: int
    computed_tokens: int
    is_exact: bool
    is_supported: bool
    """This is the verifier's verdict on our answer."""


class Reference(NamedTuple):
    text: str
    tokens: list[int]
    logs: Tensor


class References:
    """A reference is the greedy answer after a full prefill. It is kept between runs."""

    def __init__(self, model: str) -> None:
        self._model = model
        # Its store stays empty, so it reuses only exact prefixes. They change no bit of a result.
        self._arm = ScoringArm(model, store=WORK / "empty")

    def of(self, prompt: Prompt, messages: Messages) -> Reference:
        name = content_hash(json.dumps([self._model, MAX_NEW_TOKENS, messages]))
        path = WORK / "references" / f"{name}.safetensors"
        with suppress(MissError):
            saved, label = read_tensor_file(path)
            return Reference(label["text"], saved["tokens"].tolist(), saved["logs"].float())
        reply, logits = self._arm.scored(prompt, messages)
        if not reply.report.exact:
            raise RuntimeError("a reference used approximate KV")
        saved = {"tokens": logits.argmax(-1), "logs": logits.log_softmax(-1).half()}
        write_tensor_file(path, TensorFile(saved, {"text": reply.text}))
        return self.of(prompt, messages)

    def prepare(self, prompts: list[Prompt]) -> None:
        """Make the references of a group. The first leaves its prefix for the others to share."""
        self.of(prompts[0], prompts[0].messages())
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda it: self.of(it, it.messages()), prompts[1:]))


def judge(group: Group, ours: ScoringArm, references: References) -> Iterator[Judged]:
    ours.llm.prebuild([chunk for prompt in group.prompts for chunk in prompt.chunks])
    if group.is_chat:
        yield from _judge_chat(group, ours, references)
        return
    references.prepare(group.prompts)
    with ThreadPoolExecutor(len(group.prompts)) as pool:
        replies = list(pool.map(lambda it: ours.scored(it, it.messages()), group.prompts))
    for prompt, (reply, logits) in zip(group.prompts, replies, strict=True):
        yield _judged(prompt, reply, logits, references.of(prompt, prompt.messages()))


def _judge_chat(group: Group, ours: ScoringArm, references: References) -> Iterator[Judged]:
    """Judge each turn of a chat. It goes on from our answers, which the references read too."""
    history = [{"role": "system", "content": CHAT_SYSTEM}]
    for prompt in group.prompts:
        reply, logits = ours.scored(prompt, history := history + prompt.messages())
        yield _judged(prompt, reply, logits, references.of(prompt, history))
        history = [*history, {"role": "assistant", "content": reply.text}]


def _judged(prompt: Prompt, reply: Reply, logits: Tensor, reference: Reference) -> Judged:
    golds, report = prompt.question.answers, reply.report
    shared = shared_length(logits.argmax(-1).tolist(), reference.tokens)
    compared = min(shared + 1, len(reference.tokens))
    return Judged(
        question=prompt.question.text,
        template=prompt.template,
        text=reply.text,
        full_text=reference.text,
        is_right=contains_gold(reply.text, golds) if golds else None,
        is_full_right=contains_gold(reference.text, golds) if golds else None,
        kl=kl(reference.logs[:compared], logits[:compared]),
        compared_tokens=compared,
        prompt_tokens=report.prompt_tokens,
        computed_tokens=report.prompt_tokens - report.reused_tokens,
        is_exact=report.exact,
        is_supported=verify(reply.text, prompt.chunks, prompt.question.text).supported,
    )
