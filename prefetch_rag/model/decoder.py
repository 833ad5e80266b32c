"""This module gives next-token scores one at a time, from steps that check several at once."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.model.backends.base import Backend
from prefetch_rag.model.drafts import Drafter
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.scores import best_token, entropy
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.scheduling.events import Steps


class Drafting(NamedTuple):
    is_on: bool = True
    row_cost: Callable[[], float] = lambda: Backend.row_cost
    drafter: Callable[[list[int]], Drafter] = Drafter
    longest: Callable[[], int] = lambda: Backend.longest_draft
    is_greedy: bool = False
    """The caller always picks the best token, so a shortlist of the vocabulary is enough."""


class Decoder:
    """A decoder continues a text that has been read. `logits` always scores the token after `ids`.

    The caller picks every token from true scores, so drafts change the speed and nothing else.
    """

    def __init__(
        self,
        sequence: TunedSequence | PlainSequence,
        ids: list[int],
        logits: Tensor,
        drafting: Drafting,
    ) -> None:
        self.ids = list(ids)
        self.logits = logits
        self.drafter = drafting.drafter(self.ids)
        self._sequence = sequence
        self._drafting = drafting
        self._checked: deque[tuple[int, Tensor]] = deque()
        self._entropy: tuple[Tensor, float] | None = None

    @property
    def entropy(self) -> float:
        """This is the entropy of `logits`, in nats."""
        if not self._entropy or self._entropy[0] is not self.logits:
            self._entropy = self.logits, entropy(self.logits)
        return self._entropy[1]

    def advance(self, token: int, remaining: int) -> Steps[bool]:
        """Append a token, with `remaining` more to come at most, and say whether it was drafted."""
        self.ids.append(token)
        if self._checked and self._checked[0][0] == token:
            self.logits = self._checked.popleft()[1]
            return True
        yield from self._step([], self.draft(remaining - 1, []))
        return False

    def redo(self, earlier: list[int], remaining: int) -> Steps[None]:
        """Score the next token, in a step that first computes these earlier positions again."""
        # The best token seldom changes, so this step usually does the next one's work too.
        yield from self._step(earlier, self.draft(remaining - 1, [best_token(self.logits)]))

    def _step(self, earlier: list[int], draft: list[int]) -> Steps[None]:
        # A wrong draft's KV needs no undoing: the next step overwrites those positions.
        ids = self.ids + draft
        positions = [*earlier, *range(len(self.ids) - 1, len(ids))]
        compute = self._sequence.compute
        if self._drafting.is_on and isinstance(self._sequence, TunedSequence):
            compute = partial(self._sequence.compute, is_greedy=self._drafting.is_greedy)
        self.logits, *later = yield from compute(ids, positions, 1 + len(draft))
        self._checked = deque(zip(draft, later, strict=True))

    def draft(self, limit: int, likely: list[int]) -> list[int]:
        if not self._drafting.is_on or self._sequence.fallback_reason:
            return []
        limit = min(limit, self._drafting.longest())
        return self.drafter.draft(limit, likely, self._drafting.row_cost())

    def attention_weights(self) -> Tensor:
        """Return how much the row that gave `logits` attends to each token of `ids`."""
        assert isinstance(self._sequence, TunedSequence)
        return self._sequence.attention_weights(len(self.ids) - 1)

    def inner_state(self) -> Tensor:
        """Return what the predictor reads of the row that gave `logits`."""
        assert isinstance(self._sequence, TunedSequence)
        return self._sequence.inner_state(len(self.ids) - 1)


def decode_greedily(
    sequence: TunedSequence | PlainSequence,
    prompt: list[int],
    end_tokens: frozenset[int],
    limit: int,
    watch: Callable[[Decoder], None],
    start: int = 0,
) -> Steps[list[int]]:
    """Return the answer after a full prefill, with the token that ends it.

    `watch` sees each choice. The sequence already holds the prompt up to `start`.
    """
    logits = yield from sequence.compute(prompt, range(start, len(prompt)), keep=1)
    decoder, answer = Decoder(sequence, prompt, logits[0], Drafting()), []
    while True:
        watch(decoder)
        answer.append(best_token(decoder.logits))
        if answer[-1] in end_tokens or len(answer) == limit:
            return answer
        yield from decoder.advance(answer[-1], limit - len(answer))
