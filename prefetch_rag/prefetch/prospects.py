"""The scorers that look ahead also say whether a fetch mid-answer is likely to help.

Most names in an answer lead nowhere, and most doubt is about wording. The scorers tell the others
from the question and its chunks, for any model.
"""

from collections.abc import Iterable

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

    def __init__(self, sent: Iterable[str]) -> None:
        self._sent = [query.casefold() for query in sent]
        self._chunks: list[Chunk] = []
        self._leads: dict[str, list[Lead] | None] = {}

    def add(self, texts: list[str]) -> None:
        if texts:
            self._chunks, self._leads = [*self._chunks, *map(Chunk.of, texts)][-MAX_RESULTS:], {}

    def gain(self, question: str, name: str = "") -> float:
        """Return the chance of the best lead for a question, or of the best that is this name.

        Without chunks, or for a question such as "Why?", nothing shows that the prompt suffices.
        """
        if question not in self._leads:
            self._leads[question] = self._open_leads(question)
        if (leads := self._leads[question]) is None:
            return 1.0
        said = Text(name)
        own = (it for it in leads if not name or said.share_of(it.phrase) > MIN_SHARE)
        return max((lead.chance for lead in own), default=0.0)

    def _open_leads(self, question: str) -> list[Lead] | None:
        pool, scorers = Pool(question, self._chunks), Scorers.shipped()
        if not (pool.candidates and pool.weights):
            return None
        pool.rank(scorers)
        return [lead for lead in best_leads(pool, scorers) if not self._was_sent(lead, pool)]

    def _was_sent(self, lead: Lead, pool: Pool) -> bool:
        phrase = (lead.anchor.text if lead.anchor else pool.question).quote(lead.phrase).casefold()
        return any(phrase in query for query in self._sent)
