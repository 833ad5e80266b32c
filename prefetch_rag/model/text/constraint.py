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

    def apply(self, logits: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check("the answer cannot go on within its schema")
        if allowed[self._quote] and self._is_in_json() and self._is_looping():
            self._report.note("a JSON string kept repeating itself, and was closed there")
            allowed.zero_()[self._quote] = 1
        # A model's head is often wider than its vocabulary.
        allowed = torch.nn.functional.pad(allowed, (0, len(logits) - len(allowed)))
        return logits.masked_fill((allowed == 0).to(logits.device), -torch.inf)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        is_quote = b'"' in self._vocabulary.decode_bytes([token])
        self._since_quote = [] if is_quote else [*self._since_quote, token]
        self._check("the model's penalties leave no token that the schema allows")

    def require_whole(self, max_new_tokens: int) -> None:
        """Raise if the JSON was cut off, since a parser would pass half of it off as whole."""
        if not (self.grammar.is_free or self._matcher.is_accepting() or self._matcher.is_stopped()):
            raise PrefetchRagError(
                f"the JSON was not finished within max_new_tokens={max_new_tokens}: raise that, "
                f"bound the schema's strings and lists, or switch any reasoning off"
            )

    def _is_looping(self) -> bool:
        said = self._since_quote
        for turn in range(1, MAX_TURN_TOKENS + 1):
            length = max(LOOP_TURNS * turn, MIN_LOOP_TOKENS)
            if len(said) >= length and said[-length:-turn] == said[turn - length :]:
                return True
        return False

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise PrefetchRagError(f"{problem}: {self._matcher.get_error().splitlines()[0]}")
