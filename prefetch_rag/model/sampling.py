"""Choosing the next token, with transformers' own logits processors."""

from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor

from prefetch_rag.config import Decoding, ServerDecoding
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.text.constraint import Constraint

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
        if isinstance(decoding, ServerDecoding) and _Biases.are_set(decoding):
            add(_Biases(decoding))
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


class _Biases:
    """OpenAI's penalties, which count the answer's tokens alone, and its `logit_bias`."""

    def __init__(self, decoding: ServerDecoding) -> None:
        self._decoding = decoding
        self._picked = -1

    @staticmethod
    def are_set(decoding: ServerDecoding) -> bool:
        return bool(decoding.presence_penalty or decoding.frequency_penalty or decoding.logit_bias)

    def __call__(self, history: Tensor, scores: Tensor) -> Tensor:
        # Counted by the calls, since chunks that join make the prompt longer.
        self._picked += 1
        asked, biases = self._decoding, dict(self._decoding.logit_bias)
        for id, count in Counter(history[0, history.shape[1] - self._picked :].tolist()).items():
            penalty = asked.presence_penalty + count * asked.frequency_penalty
            biases[id] = biases.get(id, 0) - penalty
        if not all(0 <= id < scores.shape[1] for id in biases):
            raise PrefetchRagError("logit_bias names a token that this model does not have")
        ids = torch.tensor(list(biases), dtype=torch.int64)
        return scores.index_add(1, ids, scores.new_tensor([list(biases.values())]))


def end_tokens(defaults: Any, tokenizer: Any) -> frozenset[int]:
    ends = tokenizer.eos_token_id if defaults.eos_token_id is None else defaults.eos_token_id
    return frozenset([ends] if isinstance(ends, int) else ends or [])
