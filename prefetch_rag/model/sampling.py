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
from prefetch_rag.model.scores import best_token
from prefetch_rag.model.text.constraint import Constraint

# Below this, sampling is greedy in effect, and the scores would overflow.
MIN_TEMPERATURE = 1e-6
CPU = torch.device("cpu")


class Sampler:
    """It is greedy unless asked to sample. The model's own penalties apply, as in `generate`."""

    def __init__(
        self,
        decoding: Decoding,
        defaults: Any,
        constraint: Constraint | None,
        device: torch.device = CPU,
    ) -> None:
        """`device` is the model's. On CUDA the logits never leave it."""
        self._device = device = device if device.type == "cuda" else CPU
        self._history: tuple[list[int], Tensor] = [], torch.empty(0)
        self._constraint = constraint
        self._processors: list[Processor] = list(penalties(defaults, decoding))
        self._random: torch.Generator | None = None
        if not constraint:
            self._processors += length_rules(defaults, decoding, device)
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
        self._random = torch.Generator(device)
        if decoding.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(decoding.seed)

    @property
    def is_greedy(self) -> bool:
        """Say whether it always picks the token with the highest of the model's own logits."""
        return not (self._constraint or self._processors)

    def pick(self, logits: Tensor, ids: list[int]) -> int:
        if not self._constraint:
            return self._choose(logits, ids)
        token = self._choose(self._constraint.apply(logits), ids)
        self._constraint.take(token)
        return token

    def _choose(self, logits: Tensor, ids: list[int]) -> int:
        if self._processors:
            history, scores = self._as_tensor(ids), logits.to(self._device)[None]
            for processor in self._processors:
                scores = processor(history, scores)
            logits = scores[0]
        if self._random is None:
            return best_token(logits)
        # This is `multinomial`, whose own check of the scores would disable a GPU for the process.
        noise = torch.empty_like(logits).exponential_(generator=self._random)
        peak, token = (logits.softmax(-1) / noise).max(-1)
        if (picked := int(token.where(peak > 0, -1))) < 0:
            raise PrefetchRagError("no token can be sampled: the scores are NaN, or all ruled out")
        return picked

    def _as_tensor(self, ids: list[int]) -> Tensor:
        """A text only grows until chunks join it, so mostly its last token alone is new."""
        known, tensor = self._history
        if ids is known and tensor.shape[1] == len(ids) - 1:
            tensor = torch.cat([tensor, tensor.new_full((1, 1), ids[-1])], 1)
        else:
            tensor = torch.tensor([ids], device=self._device)
        self._history = ids, tensor
        return tensor


def _biased(asked: ServerDecoding, answer: Tensor, scores: Tensor) -> Tensor:
    """Apply OpenAI's penalties and its `logit_bias`."""
    biases = dict(asked.logit_bias)
    for id, count in Counter(answer[0].tolist()).items():
        biases[id] = biases.get(id, 0) - asked.presence_penalty - count * asked.frequency_penalty
    if not all(0 <= id < scores.shape[1] for id in biases):
        raise PrefetchRagError("logit_bias names a token that this model does not have")
    ids = torch.tensor(list(biases), dtype=torch.int64, device=scores.device)
    return scores.index_add(1, ids, scores.new_tensor([list(biases.values())]))
