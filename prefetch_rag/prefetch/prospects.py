"""The scorers that look ahead also say whether a fetch mid-answer is likely to help.

Most names in an answer lead nowhere, and most doubt is about wording. The scorers tell the others
from the question and its chunks, for any model.
"""

from collections.abc import Callable, Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.chains.leads import best_leads
from prefetch_rag.prefetch.chains.pool import Lead, Pool
from prefetch_rag.prefetch.chains.scorers import Scorers
from prefetch_rag.prefetch.chains.search import MAX_RESULTS
from prefetch_rag.prefetch.chains.text import Text

# A lead is for a name that has more than this share of its phrase.
MIN_SHARE = 0.5


class Prospects:
    """This keeps the leads of one answer's questions that have not been followed yet."""

    def __init__(self, parse: Callable[[str], Text]) -> None:
        self._parse = parse
        self._sent: list[Text] = []
        self._chunks: list[Chunk] = []
        self._leads: dict[str, list[Lead] | None] = {}

    def add(self, texts: Iterable[str], sent: Iterable[str]) -> None:
        self._chunks, self._leads = [*self._chunks, *map(Chunk.of, texts)][-MAX_RESULTS:], {}
        self._sent += map(self._parse, sent)

    def gain(self, question: str, name: str = "") -> float:
        """Return the chance of the best lead for a question, or of the best that is this name.

        Without chunks, or for a question such as "Why?", nothing shows that the prompt suffices.
        """
        if question not in self._leads:
            self._leads[question] = self._open_leads(question)
        if (leads := self._leads[question]) is None:
            return 1.0
        said = self._parse(name)
        own = (it for it in leads if not name or said.share_of(it.phrase) > MIN_SHARE)
        return next((lead.chance for lead in own), 0.0)

    def _open_leads(self, question: str) -> list[Lead] | None:
        pool, scorers = Pool(question, self._chunks, self._parse), Scorers.shipped()
        if not (pool.candidates and pool.weights):
            return None
        pool.rank(scorers)
        leads = best_leads(pool, scorers)
        return [it for it in leads if not any(query.holds(it.phrase) for query in self._sent)]
