"""Some needs show before the answer begins. Their fetches run while the prompt's chunks are read.

What they bring joins before the question is read, so no token is computed twice.
"""

from collections.abc import Sequence

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.chains.scorers import Scorers
from prefetch_rag.prefetch.chains.search import MAX_RESULTS, strategy_for

# A less likely need can wait until the answer shows it.
MIN_CHANCE = 0.3


class Opening:
    """This is one round of looking ahead, for only the likely leads."""

    def __init__(self, question: str, texts: Sequence[str], budget: int) -> None:
        latest = list(map(Chunk.of, texts[-MAX_RESULTS:]))
        self._search = strategy_for(question, latest, Scorers.shipped())
        self._leads = [it for it in self._search.next_leads(budget) if it.chance >= MIN_CHANCE]
        self.queries = [lead.query for lead in self._leads]

    def chunks_for(self, found: Sequence[Sequence[Chunk]]) -> list[Chunk]:
        """Return what is to join, given the results of each query."""
        self._search.take(list(zip(self._leads, found, strict=True)))
        return self._search.added()
