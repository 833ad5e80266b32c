"""A sampler chooses the next token, on the device that holds the logits."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor

from prefetch_rag.config import Decoding, ServerDecoding
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.device_memory import uploaded
from prefetch_rag.model.generation_config import (
    OnAnswer,
    Processor,
    length_rules,
    penalties,
    warpers,
)
from prefetch_rag.model.scores import Summarised, best_token
from prefetch_rag.model.text.constraint import Constraint

# Below this, sampling is greedy in effect, and the scores would overflow.
MIN_TEMPERATURE = 1e-6
CPU = torch.device("cpu")
NO_TOKEN = -1


class Sampler:
    """A sampler is greedy unless asked to sample. The model's penalties apply, as in `generate`."""

    def __init__(
        self,
        decoding: Decoding,
        defaults: Any,
        constraint: Constraint | None,
        device: torch.device = CPU,
    ) -> None:
        """Set up one answer's sampling. If the model's `device` is CUDA, the logits stay on it."""
        self._device = device = device if device.type == "cuda" else CPU
        self._history = list[int](), torch.empty(1, 0, dtype=torch.int64, device=device)
        self._constraint = constraint
        self._rules: list[Processor | OnAnswer] = list(penalties(defaults, decoding, device))
        self._warpers: list[Processor] = []
        self._random: torch.Generator | None = None
        self._noise: deque[Tensor] = deque()
        """This is the noise of the next tokens. Each has its own, so drafts change no sample."""
        self._written = 0
        if not constraint:
            self._rules += length_rules(defaults, decoding, device)
        if isinstance(decoding, ServerDecoding) and (
            decoding.presence_penalty or decoding.frequency_penalty or decoding.logit_bias
        ):
            self._rules.append(OnAnswer(_Biases(decoding)))
        temperature = decoding.temperature
        if decoding.do_sample and temperature is None:
            temperature = defaults.temperature or 1
        if (temperature or 0) < MIN_TEMPERATURE or decoding.do_sample is False:
            return

        self._warpers.append(transformers.TemperatureLogitsWarper(float(temperature or 1)))
        self._warpers += warpers(defaults, decoding)
        self._random = torch.Generator(device)
        if decoding.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(decoding.seed)

    @property
    def is_greedy(self) -> bool:
        """Say whether it always picks the token with the highest of the model's own logits."""
        return not self.ahead

    @property
    def ahead(self) -> Callable[[list[int], Tensor], Tensor] | None:
        """Return what a step calls to choose tokens before it waits, unless its best will do."""
        return self._choose_ahead if self._constraint or self._rules or self._random else None

    def pick(self, logits: Tensor, ids: list[int]) -> int:
        """Return the token that follows `ids`, and go on to the next."""
        if not self.ahead:
            return best_token(logits)
        token = logits.chosen if isinstance(logits, Summarised) else None
        if token is None:
            masks = self._constraint.mask() if self._constraint else None
            token = int(self._choose(logits.to(self._device)[None], ids, masks))
        if token == NO_TOKEN:
            raise PrefetchRagError("no token can be sampled: the scores are NaN, or all ruled out")
        self._written += 1
        if self._noise:
            self._noise.popleft()
        if self._constraint:
            self._constraint.take(token)
        return token

    def _choose_ahead(self, ids: list[int], logits: Tensor) -> Tensor:
        """Choose the next token, and the one behind each drafted token at the end of `ids`.

        This changes no later choice. It may leave out the last rows, which `pick` then takes.
        """
        length = len(ids) - len(logits) + 1
        if not self._constraint:
            return self._choose(logits, ids, None)
        if (masks := self._constraint.masks_along(ids[length:])) is None:
            return logits.new_empty(0)
        return self._choose(logits[: len(masks)], ids[: length + len(masks) - 1], masks)

    def _choose(self, scores: Tensor, ids: list[int], masks: Tensor | None) -> Tensor:
        """Choose a token for each of the last rows of a text, without waiting for the device."""
        rows, width = scores.shape
        if masks is not None:  # a model's head is often wider than its vocabulary
            allowed = torch.nn.functional.pad(masks, (0, width - masks.shape[1]))
            scores = scores.masked_fill(uploaded(allowed, self._device) == 0, -torch.inf)
        if self._rules:
            text, length = self._as_tensor(ids, rows - 1), len(ids) - rows + 1
            each = enumerate(scores.split(1))
            scores = torch.cat([self._ruled(it, text[:, : length + n], n) for n, it in each])
        if self._random is None:
            return scores.argmax(-1)
        for warper in self._warpers:
            scores = warper(None, scores)
        while len(self._noise) < rows:
            self._noise.append(scores.new_empty(width).exponential_(generator=self._random))
        # This is `multinomial`, whose own check of the scores would disable a GPU for the process.
        peak, tokens = (scores.softmax(-1) / torch.stack([*islice(self._noise, rows)])).max(-1)
        return tokens.where(peak > 0, NO_TOKEN)

    def _ruled(self, scores: Tensor, text: Tensor, drafted: int) -> Tensor:
        answer = text[:, text.shape[1] - self._written - drafted :]
        for rule in self._rules:
            if isinstance(rule, OnAnswer):
                scores = rule.processor(answer, scores)
            else:
                scores = rule(text, scores)
        return scores

    def _as_tensor(self, ids: list[int], drafted: int) -> Tensor:
        """Return a text's ids on the device.

        Until chunks join, only its new tokens are uploaded.
        """
        known, tensor = self._history
        if ids[: len(known)] != known:
            tensor = tensor[:, :0]
        new = torch.tensor([ids[tensor.shape[1] :]], dtype=torch.int64)
        tensor, sure = torch.cat([tensor, uploaded(new, self._device)], 1), len(ids) - drafted
        self._history = ids[:sure], tensor[:, :sure]
        return tensor


class _Biases:
    """This applies OpenAI's penalties and its `logit_bias`."""

    def __init__(self, asked: ServerDecoding) -> None:
        self._asked = asked
        self._fixed: Tensor | None = None

    def __call__(self, answer: Tensor, scores: Tensor) -> Tensor:
        asked = self._asked
        if self._fixed is None:
            biases, fixed = dict(asked.logit_bias), torch.zeros(scores.shape, dtype=torch.float64)
            if not all(0 <= id < scores.shape[1] for id in biases):
                raise PrefetchRagError("logit_bias names a token that this model does not have")
            fixed[0, list(biases)] = fixed.new_tensor(list(biases.values()))
            self._fixed = uploaded(fixed, scores.device)
        counts = torch.zeros_like(self._fixed)
        counts.scatter_add_(1, answer, counts.new_ones(answer.shape))
        present = self._fixed - counts.sign() * asked.presence_penalty
        return scores + (present - counts * asked.frequency_penalty).to(scores.dtype)
