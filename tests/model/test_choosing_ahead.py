"""Tokens that a step chooses behind a draft are those that would be picked one by one."""

import random

import pytest
import torch
from transformers import GenerationConfig

from prefetch_rag.config import ServerDecoding
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.scores import Summarised

PROMPT, TOKENS, WIDTH = [3, 1, 4, 1, 5], 30, 12
SERVER = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {2: 1.5}}


@pytest.mark.parametrize(
    ("asked", "defaults"),
    [
        ({"temperature": 1.2, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.5}, {}),
        (SERVER, {}),
        ({"temperature": 0.8}, {"min_new_tokens": 9, "eos_token_id": 0, "no_repeat_ngram_size": 2}),
    ],
)
def test_drafts_and_repairs_change_no_choice(asked, defaults):
    logits = torch.randn(TOKENS + 4, WIDTH, generator=torch.Generator().manual_seed(0))
    plain, ahead = (
        Sampler(ServerDecoding(seed=1, **asked), GenerationConfig(**defaults), None)
        for _ in range(2)
    )
    expected, ids, chance = list(PROMPT), list(PROMPT), random.Random(0)
    for row in logits:
        expected.append(plain.pick(row, expected))
    while (written := len(ids) - len(PROMPT)) < TOKENS:
        draft = [it if chance.random() < 0.7 else 7 for it in expected[len(ids) :][:3]]
        ahead.ahead([*ids, 9], -logits[:2])  # a repair discards these
        rows = logits[written : written + 4]
        for row, chosen, drafted in zip(
            rows, ahead.ahead(ids + draft, rows).tolist(), [*draft, None], strict=True
        ):
            ids.append(ahead.pick(Summarised.of(row * torch.nan, 0, 0, chosen), ids))
            if ids[-1] != drafted:
                break
    assert ids == expected[: len(ids)]


def test_a_servers_penalties_follow_openais_formula():
    sampler, ids = Sampler(ServerDecoding(**SERVER), GenerationConfig(), None), list(PROMPT)
    for row in torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0)):
        counts = [ids[len(PROMPT) :].count(id) for id in range(WIDTH)]
        biases = [1.5 * (id == 2) - 0.5 * (n > 0) - 0.3 * n for id, n in enumerate(counts)]
        ids.append(sampler.pick(row, ids))
        assert ids[-1] == (row + torch.tensor(biases)).argmax()
