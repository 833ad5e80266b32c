"""A pool holds one question's candidate chunks, and the features that rank them as chains.

The second chunk of a chain may share few words with the question. It shows itself by a link: it is
about something that a likely chunk mentions, and it holds what that chunk lacks of the question.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.chains.scorers import Features, Scorers
from prefetch_rag.prefetch.chains.text import Phrase, Text, weight_of

# These bound the work. A chunk's subject and its links stand near its start.
MAX_QUESTION_CHARACTERS, MAX_CHUNK_CHARACTERS = 1000, 4000
# A chain is looked for from this many of the likeliest chunks.
ANCHORS = 4
MIN_LINK_RARITY = 0.5


class Lead(NamedTuple):
    """This is a query that may fetch a missing chunk."""

    query: str
    phrase: Phrase
    """The missing chunk would be about this."""
    anchor: "Candidate | None" = None
    """This chunk holds the phrase. If there is none, the question does."""
    chance: float = 0.0


@dataclass(eq=False)
class Candidate:
    chunk: Chunk
    text: Text
    first_rank: int | None
    """This is its place among the question's own results."""
    match: Features
    """These features compare it with the question, and do not depend on the other chunks."""
    finds: list[tuple[Lead, int]] = field(default_factory=list)
    """These leads fetched it, each at that rank."""
    chance: float = 0.0


class Pool:
    """A pool collects the chunks that a question and its leads have fetched."""

    def __init__(
        self, question: str, first: Sequence[Chunk], parse: Callable[[str], Text] = Text
    ) -> None:
        """Pools of the same chunks can share a `parse` that remembers them."""
        self._parse = parse
        self.question = Text(question[-MAX_QUESTION_CHARACTERS:])
        self.weights = {word.stem: word.rarity for word in self.question.words}
        self._total = sum(self.weights.values()) or 1
        self._by_text: dict[str, Candidate] = {}
        self._holders = Counter[str]()
        for rank, chunk in enumerate(first):
            self._candidate(chunk, rank)

    @property
    def candidates(self) -> list[Candidate]:
        return list(self._by_text.values())

    def likeliest(self, count: int | None = None) -> list[Candidate]:
        return sorted(self.candidates, key=lambda each: -each.chance)[:count]

    def add(self, lead: Lead, found: Sequence[Chunk]) -> None:
        for rank, chunk in enumerate(found):
            self._candidate(chunk).finds.append((lead, rank))

    def rank(self, scorers: Scorers) -> None:
        """Give each candidate its chance, first alone and then as a link of a chain."""
        self.set_chances(scorers.alone.chances(alone := self.features_alone()))
        self.set_chances(scorers.chained.chances(self.features_chained(alone)))

    def set_chances(self, chances: list[float]) -> None:
        for candidate, chance in zip(self.candidates, chances, strict=True):
            candidate.chance = chance

    def cover(self, stems: Iterable[str]) -> float:
        """Return the weighted share of the question's words that are among these."""
        return math.fsum(self.weights[it] for it in self.weights.keys() & stems) / self._total

    def features_alone(self) -> list[Features]:
        candidates = self.candidates
        held = Counter(it for each in candidates for it in each.text.stems & self.question.stems)
        # A word that all the chunks hold tells none of them apart.
        telling = {it: weight / max(held[it], 1) for it, weight in self.weights.items()}
        rows = [
            each.match
            | _how_found(each)
            | {"own words": sum(w for it, w in telling.items() if it in each.text.stems)}
            for each in candidates
        ]
        for name in ("cover", "longest phrase", "opening's weight", "best sentence"):
            best = max(row[name] for row in rows)
            for row in rows:
                row[f"{name}, behind the best"] = best - row[name]
        return rows

    def features_chained(self, alone: list[Features]) -> list[Features]:
        """Add each candidate's links to the likely chunks, weighted by their chances."""
        anchors, rows = self.likeliest(ANCHORS + 1), []
        for candidate, row in zip(self.candidates, alone, strict=True):
            others = [each for each in anchors if each is not candidate][:ANCHORS]
            links = [(each.chance, self._link(each, candidate)) for each in others]
            links = links or [(0, self._link(candidate, candidate))]
            strongest = {it: max(chance * own[it] for chance, own in links) for it in links[0][1]}
            asked = candidate.text.stems & self.question.stems
            unmet = (
                self.weights[it]
                * math.prod(1 - each.chance * (it in each.text.stems) for each in others)
                for it in asked
            )
            own = {
                "chance alone": candidate.chance,
                "likelier others": sum(it.chance for it in others if it.chance > candidate.chance),
                "unmet words": math.log1p(math.fsum(unmet)),
            }
            rows.append(row | strongest | own)
        return rows

    def _candidate(self, chunk: Chunk, first_rank: int | None = None) -> Candidate:
        if chunk.text not in self._by_text:
            text = self._parse(chunk.text[:MAX_CHUNK_CHARACTERS])
            self._by_text[chunk.text] = Candidate(chunk, text, first_rank, self._match(text))
            self._holders.update(text.forms.keys())
        return self._by_text[chunk.text]

    def _match(self, text: Text) -> Features:
        words = self.question.words
        joined = [(a, b, (a.form, b.form) in text.pairs) for a, b in pairwise(words)]
        runs = ([*run] for is_held, run in groupby(joined, lambda it: it[2]) if is_held)
        lengths = [run[0][0].rarity + sum(b.rarity for _, b, _ in run) for run in runs]
        singles = (word.rarity for word in words if word.form in text.forms)
        is_named = bool(text.opening) and self.question.holds(text.opening)
        opening = self.question.share_of(text.opening)
        return {
            "cover": self.cover(text.stems),
            "best sentence": max(map(self.cover, text.sentences.values()), default=0),
            "longest phrase": math.log1p(max([*lengths, *singles], default=0)),
            "phrases": sum(lengths) / self._total,
            "is about the question": text.is_about(words),
            "opening is asked": opening,
            "opening is named": is_named,
            "opening's weight": opening * math.log1p(opening * weight_of(text.opening)),
        }

    def _link(self, anchor: Candidate, other: Candidate) -> Features:
        """Describe two chunks as a chain. Only words that the question lacks can link them."""
        a, b, asked = anchor.text, other.text, self.question
        shared = {
            form: rarity / math.sqrt(max(self._holders[form] - 1, 1))
            for form in a.forms.keys() & b.forms.keys() - asked.forms.keys()
            if (rarity := a.forms[form]) >= MIN_LINK_RARITY
        }
        pairs = (it for it in a.pairs & b.pairs if it[0] in shared and it[1] in shared)
        gain = self.cover(b.stems - a.stems)
        followed = [(it, rank) for it, rank in other.finds if it.anchor is anchor]
        named = self._names(a, b)
        return {
            "is named by it": named,
            "is named in full": named * (bool(b.opening) and a.holds(b.opening)),
            "is named, and adds": named * math.sqrt(gain),
            "names it": self._names(b, a),
            "shared subject": max((w * b.prominence[it] for it, w in shared.items()), default=0),
            "shared with its subject": max(
                (w * a.prominence[it] for it, w in shared.items()), default=0
            ),
            "shared phrase": max((shared[x] + shared[y] for x, y in pairs), default=0),
            "likeness": len(shared) / math.sqrt(1 + len(a.forms) * len(b.forms)),
            "adds": gain,
            "cover together": self.cover(a.stems | b.stems),
            "repeats": self.cover(a.stems & b.stems),
            "has the same opening": a.is_about(b.opening) * asked.share_of(b.opening),
            "was fetched from it": max((1 / (1 + rank) for _, rank in followed), default=0),
        }

    def _names(self, one: Text, other: Text) -> float:
        """Say how fully one text has the other's opening, leaving out the question's words."""
        new = [word for word in other.opening if word.form not in self.question.forms]
        return one.share_of(new) ** 2 * min(weight_of(new), 1)


def _how_found(candidate: Candidate) -> Features:
    text, rank = candidate.text, candidate.first_rank
    row = {"first rank": 0 if rank is None else 1 / (1 + rank), "is first": rank is not None}
    for kind, is_bridge in (("subject", False), ("bridge", True)):
        finds = [
            (
                math.sqrt(lead.chance),
                1 / (1 + at),
                text.is_about(lead.phrase),
                text.holds(lead.phrase),
            )
            for lead, at in candidate.finds
            if bool(lead.anchor) == is_bridge and lead.anchor is not candidate
        ] or [(0, 0, 0, False)]
        row[f"{kind}: rank"] = max(trust * place for trust, place, _, _ in finds)
        row[f"{kind}: is about it"] = max(trust * about for trust, _, about, _ in finds)
        row[f"{kind}: holds it"] = max(trust * holds for trust, _, _, holds in finds)
    return row
