"""llguidance holds an answer to its grammar, token by token."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.text.grammar import Grammar
from prefetch_rag.reporting.report import Report

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# A string is looping once it has said the same this many times, in at least this many tokens.
LOOP_TURNS, MIN_LOOP_TOKENS, MAX_TURN_TOKENS = 3, 24, 32


class Constraint:
    """This follows one answer, and masks the tokens that its grammar does not allow next."""

    def __init__(
        self,
        vocabulary: "LLTokenizer",
        grammar: Grammar,
        report: Report,
        is_in_json: Callable[[], bool],
    ) -> None:
        from llguidance import LLMatcher  # most answers have no grammar

        self.grammar = grammar
        self._vocabulary = vocabulary
        self._report = report
        self._is_in_json = is_in_json
        (self._quote,) = vocabulary.greedy_tokenize('"')
        self._since_quote: list[int] = []
        self._matcher = LLMatcher(vocabulary, grammar.lark, log_level=0)
        self._check("this schema cannot be enforced")

    def mask(self) -> Tensor:
        """Return `[1, vocabulary]`, which is 0 for each token that may not come next."""
        allowed = _as_rows([self._matcher.compute_logit_bias()])
        self._check("the answer cannot go on within its schema")
        if allowed[0, self._quote] and self._is_in_json() and _is_looping(self._since_quote):
            self._report.note("a JSON string kept repeating itself, and was closed there")
            allowed.zero_()[0, self._quote] = 1
        return allowed

    def masks_along(self, draft: list[int]) -> Tensor | None:
        """Return the next token's mask, and the mask behind each drafted token that is allowed.

        It stops short of any case that `mask` would report, and may so return None.
        """
        matcher, said, masks = self._matcher, self._since_quote, []
        for token in [*draft, None]:
            allowed = matcher.compute_logit_bias()
            if matcher.is_error() or (allowed[self._quote] and _is_looping(said)):
                break
            masks.append(allowed)
            if token is None or token >= len(allowed) or not allowed[token]:
                break
            matcher = matcher.deep_copy() if matcher is self._matcher else matcher
            matcher.consume_token(token)
            said = self._said_with(said, token)
        return _as_rows(masks) if masks else None

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._since_quote = self._said_with(self._since_quote, token)
        self._check("the model's penalties leave no token that the schema allows")

    def require_whole(self, max_new_tokens: int) -> None:
        """Raise if the JSON was cut off, since a parser would pass half of it off as whole."""
        if not (self.grammar.is_free or self._matcher.is_accepting() or self._matcher.is_stopped()):
            raise PrefetchRagError(
                f"the JSON was not finished within max_new_tokens={max_new_tokens}: raise that, "
                f"bound the schema's strings and lists, or switch any reasoning off"
            )

    def _said_with(self, said: list[int], token: int) -> list[int]:
        return [] if b'"' in self._vocabulary.decode_bytes([token]) else [*said, token]

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise PrefetchRagError(f"{problem}: {self._matcher.get_error().splitlines()[0]}")


def _is_looping(said: list[int]) -> bool:
    for turn in range(1, MAX_TURN_TOKENS + 1):
        length = max(LOOP_TURNS * turn, MIN_LOOP_TOKENS)
        if len(said) >= length and said[-length:-turn] == said[turn - length :]:
            return True
    return False


def _as_rows(masks: list[bytes]) -> Tensor:
    return torch.frombuffer(bytearray().join(masks), dtype=torch.uint8).view(len(masks), -1)
