"""Every arm gets this prompt and returns a `Result`. Imports stay light, as start-up is timed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefetch_rag import Report

TEMPLATE = (
    "Answer the question based only on the following context:\n\n{context}\n\nQuestion: {question}"
)


@dataclass
class Result:
    text: str
    first_token_s: float
    total_s: float
    tokens: int
    """This counts every token that was picked, including the one that ends the answer."""
    report: "Report | None" = None

    @property
    def token_s(self) -> float:
        return (self.total_s - self.first_token_s) / max(self.tokens - 1, 1)
