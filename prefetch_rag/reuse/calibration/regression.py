"""The quick fit is a ridge regression, made once for a model on the package's own text."""

import random
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, as_kv, as_rows, place_features
from prefetch_rag.reuse.matching.spans import matching_runs
from prefetch_rag.reuse.preamble import FIXED_DAY, Preamble
from prefetch_rag.samples.topics import sample_topics
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import TensorFile

VERSION = 1
TOPICS = 16
HELD_OUT_TOPICS = 2
RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
# Each template is a system message and a user message. Every topic is asked in two.
TEMPLATES = (
    ("", "Use these notes to answer.\n\n{context}\n\nQuestion: {question}"),
    (
        "",
        "You answer questions briefly, from sources.\n"
        "Question: {question}\nSources: {context}\nAnswer:",
    ),
    (
        "You are a careful research assistant who is trusted for accuracy.\nRely on the supplied "
        "material alone, and keep to these rules:\n1. Do not mention the material.\n2. Be direct.",
        "The material follows.\n----------\n{context}\n----------\nQuery: {question}\nAnswer: ",
    ),
    ("Answer from the documents below.\n\nDocuments:\n{context}", "{question}"),
    ("", "Context:\n{context}\n\nFrom the context above, answer this: {question}"),
    ("Help the user with the search results.", "{question}\n\nSearch results:\n\n{context}"),
)
_PARTS = ("fitted", "held_out")


@dataclass
class Moments:
    """From these sums, a ridge regression is solved and scored without its samples."""

    xx: Any = 0
    xy: Any = 0
    count: int = 0

    def add(self, stored: Tensor, true: Tensor, features: Tensor) -> None:
        rows = as_rows(stored)
        inputs = torch.cat([features.to(rows).expand(*rows.shape[:2], -1, -1), rows], dim=-1)
        self.xx = self.xx + (inputs.mT @ inputs).cpu()
        self.xy = self.xy + (inputs.mT @ as_rows(true - stored)).cpu()
        self.count += len(features)


@dataclass
class Observations:
    """These are the sums over the first `topics` topics."""

    topics: int = 0
    fitted: Moments = field(default_factory=Moments)
    held_out: Moments = field(default_factory=Moments)

    def content(self) -> TensorFile:
        tensors = {"topics": torch.tensor(self.topics)}
        for part in _PARTS:
            sums = vars(getattr(self, part))
            tensors |= {f"{part}.{name}": torch.as_tensor(it) for name, it in sums.items()}
        return TensorFile(tensors, {})

    @classmethod
    def of(cls, content: TensorFile) -> Self:
        def moments(part: str) -> Moments:
            xx, xy, count = (content.tensors[f"{part}.{name}"] for name in ("xx", "xy", "count"))
            return Moments(xx, xy, int(count)) if count else Moments()

        return cls(int(content.tensors["topics"]), *map(moments, _PARTS))


def observe_next(
    runtime: Runtime, encoder: PromptEncoder, preamble: Preamble, seen: Observations
) -> Steps[None]:
    moments = seen.fitted if seen.topics < TOPICS - HELD_OUT_TOPICS else seen.held_out
    topic = sample_topics()[-TOPICS:][seen.topics]
    yield from _observe(runtime, encoder, preamble, seen.topics, topic, moments)
    seen.topics += 1


def solve(runtime: Runtime, seen: Observations) -> Steps[QuickFit]:
    fitted, held_out = seen.fitted, seen.held_out
    if not (fitted.count and held_out.count):
        return _absent("the model's window is too short for the calibration prompts")
    layers = []
    for layer in range(len(fitted.xx)):
        layers.append(_fit(fitted, held_out, layer))
        yield None
    weights = torch.stack(layers)
    if not weights.any():
        return _absent("it did not help on prompts that it was not fitted on")
    place, own = weights[:, :, : -weights.shape[-1]], weights[:, :, -weights.shape[-1] :]
    width = max(width for _, width in runtime.backend.kv_shapes)
    return QuickFit(TensorFile({"own": own.half(), "place": as_kv(place, width)}, {}))


def _absent(reason: str) -> QuickFit:
    return QuickFit(TensorFile({}, {"absent": reason}))


def _observe(
    runtime: Runtime,
    encoder: PromptEncoder,
    preamble: Preamble,
    number: int,
    topic: dict[str, list[str]],
    moments: Moments,
) -> Steps[None]:
    """Compare a topic's passages, read alone, with the same passages in whole prompts."""
    assert runtime.rotation
    alone: dict[str, Tensor] = {}
    for turn, question in enumerate(topic["questions"], start=2 * number):
        if not (sample := sample_prompt(encoder, preamble, turn, question, topic["passages"])):
            continue
        prompt, passages, question_first = sample
        with runtime.tuned_sequence() as sequence:
            yield from sequence.compute(prompt.ids, range(len(prompt.ids)))
            true = runtime.rotation.unrotated(sequence.read(0, len(prompt.ids)), 0)

        for order, passage in enumerate(passages):
            ids, ends = encoder.encode_text(passage)
            if passage not in alone:
                (alone[passage],) = yield from preamble.prefill_chunks([ids])
            for at, row, length in matching_runs(prompt, prompt.text.index(passage), ids, ends):
                moments.add(
                    alone[passage][..., row : row + length, :],
                    true[..., at : at + length, :],
                    place_features(range(row, row + length), order, question_first),
                )
            yield None


def sample_prompt(
    encoder: PromptEncoder, preamble: Preamble, turn: int, question: str, passages: list[str]
) -> tuple[Prompt, list[str], bool] | None:
    """Return a prompt with as many passages as the model has room for, if that is two or more.

    The passages follow in their order, and then whether the question stands before them.
    """
    template, passages = TEMPLATES[turn % len(TEMPLATES)], [each.strip() for each in passages]
    random.Random(turn).shuffle(passages)
    is_first = "".join(template).index("{question}") < "".join(template).index("{context}")
    for count in range(len(passages), 1, -1):
        context = "\n\n".join(passages[:count])
        texts = [text.format(context=context, question=question) for text in template]
        if len(encoder.encode_text("".join(texts))[0]) < preamble.max_chunk_tokens:
            messages = [it for it in map(Message, ("system", "user"), texts) if it.content]
            return encoder.encode(messages, FIXED_DAY), passages[:count], is_first
    return None


def _fit(fitted: Moments, held_out: Moments, layer: int) -> Tensor:
    """Return a layer's weights at the ridge that does best on held-out prompts, or zeros."""
    xx, xy = fitted.xx[layer].double(), fitted.xy[layer].double()
    test_xx, test_xy = held_out.xx[layer].double(), held_out.xy[layer].double()

    def gain(ridge: float) -> float:
        weights = _solve(xx, xy, fitted.count, ridge)
        return float((weights * (2 * test_xy - test_xx @ weights)).sum())

    best, ridge = max((gain(ridge), ridge) for ridge in RIDGES)
    if layer == 0 or not best > 0:  # the first layer's KV depends on the token alone
        return torch.zeros_like(xy).float()
    return _solve(xx + test_xx, xy + test_xy, fitted.count + held_out.count, ridge).float()


def _solve(xx: Tensor, xy: Tensor, count: int, ridge: float) -> Tensor:
    # Each input is penalised by its own variance. Input 0 is the constant, so its row holds sums.
    variance = xx.diagonal(dim1=-2, dim2=-1) - xx[:, 0] ** 2 / count
    penalty = ridge * variance.clamp_min(0)
    penalty[:, : -xy.shape[-1]] = 1.0  # the few place features need next to none
    solution: Tensor = torch.linalg.solve(xx + torch.diag_embed(penalty + 1e-6 * count), xy)
    return solution
