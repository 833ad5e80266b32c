"""This module gives next-token scores one at a time, from steps that check several at once."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from prefetch_rag.model.backends.base import Backend
from prefetch_rag.model.drafts import Drafter, Leaf
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.scores import Scores, SummarisedRows, best_token, entropy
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
        self._scores: Scores = []
        self._checked: dict[tuple[int, int], int] = {}
        """This gives the row of the last step that checked a token, by its position and id."""
        self._first = 0
        """The last step's first scored row had its KV written here."""
        self._entropy: tuple[Tensor, float] | None = None

    @property
    def entropy(self) -> float:
        """Return the entropy of `logits`, in nats."""
        if not self._entropy or self._entropy[0] is not self.logits:
            self._entropy = self.logits, entropy(self.logits)
        return self._entropy[1]

    def advance(self, token: int, remaining: int) -> Steps[bool]:
        """Append a token, with `remaining` more to come at most, and say whether it was drafted."""
        row = self._checked.get((position := len(self.ids), token))
        self.ids.append(token)
        if row is None:
            yield from self._step([], remaining - 1, [])
            return False
        self.logits = self._scores[row]
        if (home := self._first + row) != position:
            assert isinstance(self._sequence, TunedSequence)
            self._sequence.take_leaf(home, position)
            self._checked = {}
        return True

    def redo(self, earlier: list[int], remaining: int) -> Steps[None]:
        """Score the next token, in a step that first computes these earlier positions again."""
        # The best token seldom changes, so this step usually does the next one's work too.
        yield from self._step(earlier, remaining - 1, [best_token(self.logits)])

    def _step(self, earlier: list[int], limit: int, likely: list[int]) -> Steps[None]:
        sequence, length = self._sequence, len(self.ids)
        if not (self._drafting.is_on and isinstance(sequence, TunedSequence)):
            (self.logits,) = yield from sequence.compute(self.ids, [*earlier, length - 1], 1)
            return
        # A wrong draft's KV needs no undoing: the next step overwrites those positions.
        draft, leaves = self._draft(limit, likely, sequence.backend.takes_leaves)
        guesses = [*enumerate(draft, length), *((length + at, token) for at, token in leaves)]
        ids = self.ids + [token for _, token in guesses]
        positions, beside = [*earlier, *range(length - 1, len(ids))], guesses[len(draft) :]
        self._scores = scores = yield from sequence.check(
            ids, positions, 1 + len(guesses), self._drafting.is_greedy, [at for at, _ in beside]
        )
        self.logits, self._first = scores[0], length - 1
        self._checked = {guess: row for row, guess in enumerate(guesses, 1)}
        if isinstance(scores, SummarisedRows):
            pairs = [*pairwise([-1, *self.ids[-2:]][-2:] + draft)]
            pairs += [(ids[at - 1], token) for at, token in beside]
            self.drafter.recycler.learn(pairs, scores.runners_up())

    def _draft(
        self, limit: int, likely: list[int], may_branch: bool
    ) -> tuple[list[int], list[Leaf]]:
        """Return a draft and its leaves. Only a greedy call gets leaves, as rows slow a sampler."""
        drafting, rows = self._drafting, self._drafting.longest()
        draft = self.drafter.draft(min(limit, rows), likely, drafting.row_cost())
        return (
            self.drafter.branched(draft, rows) if may_branch and drafting.is_greedy else (draft, [])
        )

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
