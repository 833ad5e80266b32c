"""A search decides, round by round, what one question fetches and which of the chunks it adds."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.chains.leads import best_leads
from prefetch_rag.prefetch.chains.pool import MAX_QUESTION_CHARACTERS, Lead, Pool
from prefetch_rag.prefetch.chains.scorers import Scorers
from prefetch_rag.prefetch.chains.text import Text
from prefetch_rag.prefetch.query import parts_of

# Only this many results of each search are ranked.
MAX_RESULTS = 24
MAX_ROUNDS, MAX_ADDED = 3, 4
# A round is made for a lead with this chance. Once the question waits anyway, less will do.
FIRE, FIRE_AGAIN, FIRE_ALONGSIDE = 0.1, 0.05, 0.03
# A chunk is added from this chance on.
JOIN, JOIN_AS_SECOND = 0.06, 0.3
# One of several questions is met if a single sentence has this share of its words.
PART_MET = 0.7
# A retriever returns something even for "Can you put it in simple terms?"
MIN_PART_COVER = 0.25
# With fewer, as in "Why?" or "Could you help me?", a question has no subject of its own.
MIN_PART_WORDS = 2

Results = Sequence[tuple[Lead, Sequence[Chunk]]]


class Strategy(Protocol):
    def next_leads(self, budget: int) -> list[Lead]:
        """Choose up to `budget` leads to follow at once. None means that the search is over."""

    def take(self, results: Results) -> None:
        """Take in what those leads fetched."""

    def added(self) -> list[Chunk]:
        """Return the new chunks that are worth a place in the prompt, the best first."""

    def chances(self) -> dict[str, float]:
        """Return, by each chunk's text, the chance that the question needs it."""


def strategy_for(question: str, first: Sequence[Chunk], scorers: Scorers) -> Strategy:
    parts = parts_of(question[-MAX_QUESTION_CHARACTERS:])
    parts = [it for it in dict.fromkeys(parts) if len(Text(it).words) >= MIN_PART_WORDS]
    if len(parts) > 1:
        return PartSearch(parts, first, scorers)
    return ChainSearch(question, first, scorers)


class ChainSearch:
    """This follows the leads of a single question from chunk to chunk."""

    def __init__(self, question: str, first: Sequence[Chunk], scorers: Scorers) -> None:
        self.pool = Pool(question, first[:MAX_RESULTS])
        self.pool.rank(scorers)
        self._scorers = scorers
        self._followed: list[Lead] = []
        self._rounds = 0

    def next_leads(self, budget: int) -> list[Lead]:
        self._rounds += 1
        if self._rounds > MAX_ROUNDS or not budget or not self.pool.weights:
            return []
        # The first round leaves a fetch for the next hop.
        most, least = (max(budget - 1, 1), FIRE) if self._rounds == 1 else (budget, FIRE_AGAIN)
        chosen: list[Lead] = []
        for lead in best_leads(self.pool, self._scorers):
            if len(chosen) == most or lead.chance < (FIRE_ALONGSIDE if chosen else least):
                break
            if not any(_overlap(lead, each) for each in self._followed + chosen):
                chosen.append(lead)
        self._followed += chosen
        return chosen

    def take(self, results: Results) -> None:
        for lead, found in results:
            self.pool.add(lead, found[:MAX_RESULTS])
        self.pool.rank(self._scorers)

    def added(self) -> list[Chunk]:
        new = (each for each in self.pool.likeliest() if each.first_rank is None)
        return [each.chunk for each in new if each.chance >= JOIN][:MAX_ADDED]

    def chances(self) -> dict[str, float]:
        return {each.chunk.text: each.chance for each in self.pool.candidates}


class PartSearch:
    """This fetches for each of several questions that no chunk meets, and ranks for each apart."""

    def __init__(self, parts: list[str], first: Sequence[Chunk], scorers: Scorers) -> None:
        self._first, self._scorers = list(first[:MAX_RESULTS]), scorers
        self._parse = cache(Text)
        self._pools = {part: self._ranked(part, self._first) for part in parts}
        self._open = [
            Lead(part, (), chance=1 - pool.likeliest()[0].chance)
            for part, pool in self._pools.items()
            if max(each.match["best sentence"] for each in pool.candidates) < PART_MET
        ]

    def next_leads(self, budget: int) -> list[Lead]:
        leads, self._open = sorted(self._open, key=lambda lead: -lead.chance)[:budget], []
        return leads

    def take(self, results: Results) -> None:
        for lead, found in results:
            self._pools[lead.query] = self._ranked(lead.query, [*found[:MAX_RESULTS], *self._first])

    def added(self) -> list[Chunk]:
        known = {each.text for each in self._first}
        new = {
            each.chunk.text: each.chunk
            for pool in self._pools.values()
            for rank, each in enumerate(pool.likeliest(2))
            if each.chunk.text not in known
            and each.match["cover"] >= MIN_PART_COVER
            and each.chance >= (JOIN_AS_SECOND if rank else JOIN)
        }
        return list(new.values())

    def chances(self) -> dict[str, float]:
        """Return each chunk's chance. A question's best counts as certain, so each keeps one."""
        chances: dict[str, float] = {}
        for pool in self._pools.values():
            for rank, each in enumerate(pool.likeliest()):
                text = each.chunk.text
                chances[text] = max(chances.get(text, 0), each.chance if rank else 1)
        return chances

    def _ranked(self, part: str, chunks: list[Chunk]) -> Pool:
        pool = Pool(part, chunks, self._parse)
        pool.set_chances(self._scorers.alone.chances(pool.features_alone()))
        return pool


def _overlap(one: Lead, other: Lead) -> bool:
    a, b = ({word.form for word in each.phrase} for each in (one, other))
    return len(a & b) > min(len(a), len(b)) / 2
