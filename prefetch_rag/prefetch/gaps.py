"""What a question's chunks may lack, read from the words alone and before the first token.

A gap is one of several questions, a name in the question, or a bridge: a name that a chunk links
to the question's subject, and that the question goes on to ask about.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from prefetch_rag.prefetch.query import parts_of
from prefetch_rag.util.words import names, sentences, stems

# These bound the work. A chunk's subject and its links stand near its start.
MAX_QUESTION_CHARACTERS, MAX_CHUNK_CHARACTERS, MAX_CHUNKS = 1000, 4000, 24
ANCHORS, MAX_BRIDGES = 3, 60
OPENING_WORDS, CUE_WORDS = 5, 4
# With fewer, as in "Why?" or "Could you help me?", a question has no subject of its own.
MIN_PART_WORDS = 2
# A subject that is described instead of named: "the director of", "the band that", "X's father".
_INDIRECT = re.compile(
    r"\bthe (?:[a-z-]+ ){1,3}(?:of|that|who|which|whose|where)\b|'s [a-z]+"
    r"|\b\w+,? (?:who|whose|that) [a-z]+"
)

Kind = Literal["part", "name", "bridge"]
Features = dict[str, float]


class Gap(NamedTuple):
    kind: Kind
    subject: frozenset[str]
    """A chunk that fills the gap would hold these stems."""
    query: str
    features: Features


@dataclass(frozen=True)
class Passage:
    text: str
    words: frozenset[str]
    opening: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Passage":
        words = stems(text := text[:MAX_CHUNK_CHARACTERS])
        return cls(text, frozenset(words), tuple(words[: 3 * OPENING_WORDS]))

    def subject(self) -> str:
        """Return the name that the passage opens with, if it has one."""
        first = next(names(self.text[:200]), None)
        return self.text[first] if first and first.start <= len("The ") else ""

    def holds(self, subject: frozenset[str]) -> float:
        return len(subject & self.words) / max(len(subject), 1)

    def is_about(self, subject: frozenset[str]) -> bool:
        """Say whether the passage opens with the subject, which a middle name may interrupt."""
        opening = self.opening[: min(len(subject) + 2, 3 * OPENING_WORDS)]
        return bool(subject) and subject <= set(opening) and opening[0] in subject


class Evidence:
    """Compares a question with the chunks that have been found for it."""

    def __init__(self, question: str, texts: Sequence[str]) -> None:
        self.question = question[-MAX_QUESTION_CHARACTERS:]
        self.asked = frozenset(stems(self.question))
        self.passages = [Passage.of(text) for text in texts[-MAX_CHUNKS:]]
        held = Counter(word for each in self.passages for word in each.words & self.asked)
        # A word that all the chunks hold tells none of them apart.
        self._weights = {word: 1 / math.sqrt(1 + held[word]) for word in sorted(self.asked)}
        self.missing = self.asked.difference(held)
        parts = [it for it in parts_of(self.question) if len(stems(it)) >= MIN_PART_WORDS]
        self.parts = parts if len(parts) > 1 else []
        self._roles = frozenset(stems(" ".join(_INDIRECT.findall(self.question))))
        self._names = {
            frozenset(stems(sentence[at])): sentence[at]
            for sentence in sentences(self.question)
            for at in names(sentence)
            if at.start or " " in sentence[at]  # any first word has a capital
        }
        if not self._names:  # it may be in lower case
            subjects = (each.subject() for each in self.passages)
            self._names = {
                key: it for it in subjects if (key := frozenset(stems(it))) <= self.asked and it
            }

    def extended(self, texts: list[str]) -> "Evidence":
        return (
            Evidence(self.question, [*(it.text for it in self.passages), *texts]) if texts else self
        )

    def relevance(self, words: frozenset[str]) -> float:
        """Return the weighted share of the question's words that are among these."""
        found = sum(weight for word, weight in self._weights.items() if word in words)
        return found / (sum(self._weights.values()) or 1)

    def would_gain_by(self, text: str) -> bool:
        """Say whether a text brings a missing word, and is as relevant as the best chunk."""
        words = Passage.of(text).words
        best = max((self.relevance(each.words) for each in self.passages), default=0)
        return bool(words & self.missing) and self.relevance(words) >= best

    def can_spare(self, text: str) -> bool:
        """Say whether the question neither names this chunk nor needs a word that only it has."""
        own = Passage.of(text)
        others = frozenset[str]().union(*(it.words for it in self.passages if it != own))
        return not self._is_asked_about(own) and own.words & self.asked <= others

    def gaps(self) -> list[Gap]:
        if self.parts:
            return [self._part(each) for each in self.parts]
        shared = {
            "words": math.log1p(len(self.asked)),
            "names": min(len(self._names), 2),
            "indirect": min(len(_INDIRECT.findall(self.question)), 2),
            "best chunk": max((self.relevance(it.words) for it in self.passages), default=0),
        }
        anchors = sorted(self.passages, key=self._anchoring, reverse=True)[:ANCHORS]
        said = (it for each in anchors for it in sentences(each.text))
        shared["best sentence"] = max(
            (self.relevance(frozenset(stems(it))) for it in said), default=0
        )
        bridges = [it for rank, each in enumerate(anchors) for it in self._bridges(each, rank)]
        gaps = [*(self._name(*each) for each in self._names.items()), *bridges]
        return [gap._replace(features=gap.features | shared) for gap in gaps]

    def _coverage(self, subject: frozenset[str]) -> Features:
        return {
            "has its chunk": any(each.is_about(subject) for each in self.passages),
            "mentions": math.log1p(sum(subject <= each.words for each in self.passages)),
            "one word": len(subject) == 1,
        }

    def _part(self, part: str) -> Gap:
        subject = frozenset(stems(part))
        held = max((each.holds(subject) for each in self.passages), default=0)
        return Gap("part", subject, part, {"held": held})

    def _name(self, subject: frozenset[str], name: str) -> Gap:
        own = {
            "others": min(len(self._names) - 1, 2),
            "compares": " or " in self.question or " and " in self.question,
        }
        return Gap("name", subject, name, self._coverage(subject) | own)

    def _is_asked_about(self, passage: Passage) -> bool:
        subject = frozenset(stems(passage.subject()))
        return bool(subject and subject <= self.asked) or any(map(passage.is_about, self._names))

    def _anchoring(self, passage: Passage) -> float:
        return self.relevance(passage.words) + 0.3 * self._is_asked_about(passage)

    def _bridges(self, anchor: Passage, rank: int) -> Iterator[Gap]:
        shared = {
            "anchor is asked about": self._is_asked_about(anchor),
            "anchor's relevance": self.relevance(anchor.words),
            "anchor's rank": rank,
            "anchor lacks": math.log1p(len(self.asked - anchor.words)),
        }
        named = frozenset[str]().union(*self._names)
        seen: set[frozenset[str]] = set()
        for number, sentence in enumerate(sentences(anchor.text)):
            relevance = self.relevance(frozenset(stems(sentence)))
            for at in names(sentence):
                subject = frozenset(stems(name := sentence[at]))
                if subject <= self.asked or subject in seen or len(seen) == MAX_BRIDGES:
                    continue
                seen.add(subject)
                before = stems(sentence[max(0, at.start - 80) : at.start])
                cues = [word in self.asked - named for word in before[: -CUE_WORDS - 1 : -1]]
                own = {
                    "cue": 1 / (1 + cues.index(True)) if any(cues) else 0,
                    "cue, in a chunk asked about": any(cues) and shared["anchor is asked about"],
                    "has its role": any(cues)
                    and bool(self._roles.intersection(before[-CUE_WORDS:])),
                    "sentence's relevance": relevance,
                    "sentence": math.log1p(number),
                    "earlier names": math.log(len(seen)),
                    "opens its sentence": not before,
                    "partly asked": bool(subject & self.asked),
                }
                yield Gap("bridge", subject, name, self._coverage(subject) | shared | own)

    def worth(self, gap: Gap, need: float, passage: Passage, rank: int) -> Features:
        """Describe a chunk that the gap's query found. `need` is the gap's log-odds."""
        before = max((each.holds(gap.subject) for each in self.passages), default=0)
        return {
            "need": need,
            "rank": math.log1p(rank),
            "is about it": passage.is_about(gap.subject),
            "holds it": passage.holds(gap.subject),
            "holds more of it": passage.holds(gap.subject) - before,
            "relevance": self.relevance(passage.words),
            "missing words": self.relevance(passage.words & self.missing),
        }
