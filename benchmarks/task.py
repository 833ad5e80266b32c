"""What every arm is asked, and what it returns. Light to import: start-up is measured."""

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
    """Every token that was picked, the one that ends the answer included."""
    report: "Report | None" = None

    @property
    def token_s(self) -> float:
        return (self.total_s - self.first_token_s) / max(self.tokens - 1, 1)
