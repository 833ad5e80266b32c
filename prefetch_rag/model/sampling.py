"""Choosing the next token, with transformers' own logits processors."""

from typing import Any

import torch
import transformers
from torch import Tensor

from prefetch_rag.config import Decoding
from prefetch_rag.model.text.grammar import Constraint

GENERATE_TOP_K = 50


class Sampler:
    """Greedy unless asked to sample. The model's own penalties apply, as in `generate`."""

    def __init__(self, decoding: Decoding, defaults: Any, constraint: Constraint | None) -> None:
        self._constraint = constraint
        self._processors: list[Any] = []
        self._random: torch.Generator | None = None
        add = self._processors.append
        if (penalty := decoding.repetition_penalty or defaults.repetition_penalty or 1) != 1:
            add(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
        if defaults.no_repeat_ngram_size:
            add(transformers.NoRepeatNGramLogitsProcessor(defaults.no_repeat_ngram_size))
        if defaults.bad_words_ids:
            add(transformers.NoBadWordsLogitsProcessor(defaults.bad_words_ids))
        if defaults.suppress_tokens:
            add(transformers.SuppressTokensLogitsProcessor(defaults.suppress_tokens))
        temperature = decoding.temperature
        if decoding.do_sample and temperature is None:
            temperature = defaults.temperature or 1
        if not temperature or decoding.do_sample is False:
            return

        add(transformers.TemperatureLogitsWarper(float(temperature)))
        if top_k := next(
            k for k in (decoding.top_k, defaults.top_k, GENERATE_TOP_K) if k is not None
        ):
            add(transformers.TopKLogitsWarper(top_k))
        if top_p := decoding.top_p or defaults.top_p:
            add(transformers.TopPLogitsWarper(top_p))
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


def end_tokens(defaults: Any, tokenizer: Any) -> frozenset[int]:
    ends = tokenizer.eos_token_id if defaults.eos_token_id is None else defaults.eos_token_id
    return frozenset([ends] if isinstance(ends, int) else ends or [])


def entropy(logits: Tensor) -> float:
    """Of one row of scores, in nats."""
    return float(torch.special.entr(logits.softmax(-1)).sum())
