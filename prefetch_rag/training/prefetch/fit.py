"""All the parts are fitted together, under one loss."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from prefetch_rag.prefetch.generator import QueryGenerator
from prefetch_rag.prefetch.network import Network
from prefetch_rag.training.prefetch.labels import UNKNOWN, Labels, labels_of, query_examples
from prefetch_rag.training.prefetch.traces import Trace
from prefetch_rag.util.progress import progress

NEED_WEIGHT, WAIT_WEIGHT, SUFFICIENCY_WEIGHT, CLARITY_WEIGHT, QUERY_WEIGHT = 1, 0.5, 0.5, 0.3, 1
EPOCHS = 12
MAX_STEPS = 2000
ANSWERS_A_STEP, QUERIES_A_STEP = 16, 8
LEARNING_RATE, INNER_LEARNING_RATE, QUERY_LEARNING_RATE = 3e-3, 3e-4, 2e-3
WEIGHT_DECAY = 0.1


def fit(traces: Sequence[Trace], levels: list[float], generator: QueryGenerator | None) -> Network:
    network, chance = _standardised(traces, len(levels)), random.Random(0)
    answers = [(each.signals, labels_of(each.account, levels)) for each in traces]
    queries = [example for each in traces for example in query_examples(each.account)]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in network.parameters() if p is not network.inner.weight]},
        {"params": [network.inner.weight], "lr": INNER_LEARNING_RATE},
    ]
    if generator:
        groups.append({"params": list(generator.adapter().values()), "lr": QUERY_LEARNING_RATE})
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    steps = min(EPOCHS * math.ceil(len(answers) / ANSWERS_A_STEP), MAX_STEPS)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), 1 - step / steps)
    )
    with progress("Training", steps) as advance:
        for _ in range(steps):
            loss = _loss(network, chance.sample(answers, min(ANSWERS_A_STEP, len(answers))))
            if generator:
                loss += QUERY_WEIGHT * generator.loss(chance.choices(queries, k=QUERIES_A_STEP))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            advance(f"loss {loss.item():.2f}")
    return network.eval().requires_grad_(False)


def _standardised(traces: Sequence[Trace], levels: int) -> Network:
    count = sum(len(each.signals) for each in traces)
    network = Network(traces[0].signals.shape[1], levels)
    mean = torch.stack([each.signals.float().sum(0) for each in traces]).sum(0) / count
    squares = torch.stack([(each.signals.float() - mean).square().sum(0) for each in traces])
    network.mean, network.deviation = mean, (squares.sum(0) / count).sqrt().clamp_min(1e-3)
    torch.nn.init.zeros_(network.inner.weight)  # the inner signals have to earn their say
    return network


def _loss(network: Network, batch: list[tuple[Tensor, Labels]]) -> Tensor:
    scores = network(torch.cat([network.windows(signals.float()) for signals, _ in batch]))
    labels = Labels(*map(torch.cat, zip(*(labels for _, labels in batch), strict=True)))
    waits = cross_entropy(scores.wait, labels.wait, ignore_index=UNKNOWN, reduction="none")
    return (
        NEED_WEIGHT * _yes_or_no(scores.need, labels.need)
        + WAIT_WEIGHT * _mean_where_known(waits, labels.wait)
        + SUFFICIENCY_WEIGHT * _yes_or_no(scores.sufficiency, labels.sufficiency)
        + CLARITY_WEIGHT * _yes_or_no(scores.clarity, labels.clarity)
    )


def _yes_or_no(logits: Tensor, labels: Tensor) -> Tensor:
    losses = binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
    return _mean_where_known(losses, labels)


def _mean_where_known(losses: Tensor, labels: Tensor) -> Tensor:
    known = labels != UNKNOWN
    return losses[known].sum() / known.sum().clamp_min(1)
