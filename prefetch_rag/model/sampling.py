"""Choosing the next token."""

from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from prefetch_rag.config import Decoding, ServerDecoding
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.generation_config import (
    OnAnswer,
    Processor,
    length_rules,
    penalties,
    warpers,
)
from prefetch_rag.model.text.constraint import Constraint

# Below this, sampling is greedy in effect, and the scores would overflow.
MIN_TEMPERATURE = 1e-6


class Sampler:
    """Greedy unless asked to sample. The model's own penalties apply, as in `generate`."""

    def __init__(self, decoding: Decoding, defaults: Any, constraint: Constraint | None) -> None:
        self._constraint = constraint
        self._processors: list[Processor] = list(penalties(defaults, decoding))
        self._random: torch.Generator | None = None
        if not constraint:
            self._processors += length_rules(defaults, decoding)
        if isinstance(decoding, ServerDecoding) and (
            decoding.presence_penalty or decoding.frequency_penalty or decoding.logit_bias
        ):
            self._processors.append(OnAnswer(partial(_biased, decoding)))
        temperature = decoding.temperature
        if decoding.do_sample and temperature is None:
            temperature = defaults.temperature or 1
        if (temperature or 0) < MIN_TEMPERATURE or decoding.do_sample is False:
            return

        self._processors.append(transformers.TemperatureLogitsWarper(float(temperature or 1)))
        self._processors += warpers(defaults, decoding)
        self._random = torch.Generator()
        if decoding.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(decoding.seed)

    def pick(self, logits: Tensor, ids: list[int]) -> int:
        if not self._constraint:
            return self._choose(logits, ids)
        token = self._choose(self._constraint.apply(logits), ids)
        self._constraint.take(token)
        return token

    def _choose(self, logits: Tensor, ids: list[int]) -> int:
        if self._processors:
            history, scores = torch.tensor([ids]), logits.cpu()[None]
            for processor in self._processors:
                scores = processor(history, scores)
            logits = scores[0]
        if self._random is None:
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(-1), 1, generator=self._random))


def _biased(asked: ServerDecoding, answer: Tensor, scores: Tensor) -> Tensor:
    """OpenAI's penalties and its `logit_bias`."""
    biases = dict(asked.logit_bias)
    for id, count in Counter(answer[0].tolist()).items():
        biases[id] = biases.get(id, 0) - asked.presence_penalty - count * asked.frequency_penalty
    if not all(0 <= id < scores.shape[1] for id in biases):
        raise PrefetchRagError("logit_bias names a token that this model does not have")
    ids = torch.tensor(list(biases), dtype=torch.int64)
    return scores.index_add(1, ids, scores.new_tensor([list(biases.values())]))
