"""Leads are the queries that may fetch what a question's chunks lack.

A subject is a phrase of the question that may have no chunk yet. A bridge is a phrase of a likely
chunk that the question does not name but goes on to ask about, such as a film's director.
"""

import math
import re
from collections.abc import Iterator, Set
from itertools import islice, pairwise

from prefetch_rag.prefetch.chains.pool import Candidate, Lead, Pool
from prefetch_rag.prefetch.chains.scorers import Features, Scorers
from prefetch_rag.prefetch.chains.text import (
    APART,
    LINKED,
    MAX_PHRASE_WORDS,
    TIGHT,
    Phrase,
    Text,
    Word,
    phrases,
    weight_of,
)
from prefetch_rag.util.words import stems

BRIDGE_ANCHORS, MIN_ANCHOR_CHANCE, MAX_PHRASES = 3, 0.1, 60
CUE_WORDS, MAX_QUERY_WORDS = 4, 12
MIN_PHRASE_WEIGHT = 0.6
# This matches a subject that is described instead of named: "the director of", "the band that",
# "X's father".
INDIRECT = re.compile(
    r"\bthe (?:[a-z-]+ ){1,3}(?:of|that|who|which|whose|where)\b|['\u2019]s [a-z]+"
    r"|\b\w+,? (?:who|whose|that) [a-z]+|\u7684\w{1,4}"
)
_DIRECT = re.compile(r"\s*wh(?:o|at) (?:is|was|are|were) ")
_CHOICE = re.compile(r"\b(?:or|both|same)\b|\u8fd8\u662f|\u6216")
# This matches the two sides of a choice: "..., Harbour Lights or The Long Tide?"
_SIDE = re.compile(r"(?<=, )[^,?]{1,80}?(?= or )|(?<= or )[^,?]{1,80}")
_BY = re.compile(r"\bby (?:the )?$|\u7531$")
# A question and its chunk often name one relation from its two ends, or by another word.
_RELATIONS = [
    frozenset(stems(words))
    for words in (
        "father mother parent son daughter child children grandfather grandmother grandchild",
        "husband wife spouse married widow partner",
        "brother sister sibling",
        "author writer wrote written novel book",
        "performer singer sang sung song album recorded",
        "owner owned owns subsidiary acquired",
        "head led leader leads manager managed runs",
        "maker made manufacturer built developer producer",
    )
]

Proposal = tuple[Lead, Features]


def best_leads(pool: Pool, scorers: Scorers) -> list[Lead]:
    """Return every lead with its chance, the likeliest first."""
    proposer, leads = Proposer(pool), list[Lead]()
    for scorer, proposals in (
        (scorers.subject, list(proposer.subjects())),
        (scorers.bridge, list(proposer.bridges())),
    ):
        chances = scorer.chances([features for _, features in proposals])
        leads += [it._replace(chance=p) for (it, _), p in zip(proposals, chances, strict=True)]
    return sorted(leads, key=lambda lead: -lead.chance)


class Proposer:
    """This lists the leads of a ranked pool, each with its features."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._question = pool, pool.question
        self._likely = likely = pool.likeliest(2 * BRIDGE_ANCHORS)
        lowered = pool.question.text.casefold()
        self._roles = Text(" . ".join(indirect := INDIRECT.findall(lowered))).stems
        missing = [word for word in pool.question.words if word.stem not in likely[0].text.stems]
        chances = [each.chance for each in likely] + [0, 0]
        self._shared = {
            "question's words": math.log1p(len(pool.weights)),
            "indirect": min(len(indirect), 2),
            "choice": bool(_CHOICE.search(lowered)),
            "is the role itself": bool(_DIRECT.match(lowered)) and len(indirect) == 1,
            "missing words": math.log1p(weight_of(missing)),
            "missing names": math.log1p(weight_of([*filter(_may_be_a_name, missing)])),
            "best is asked about": likely[0].match["opening is asked"],
            "second is asked about": likely[:2][-1].match["opening is asked"],
            "best chance": chances[0],
            "second chance": chances[1],
            "best cover": max(each.match["cover"] for each in likely),
            "best sentence": max(each.match["best sentence"] for each in likely),
            "cover of two": pool.cover(it for each in likely[:2] for it in each.text.stems),
        }

    def subjects(self) -> Iterator[Proposal]:
        """Yield the question's phrases. Its capitals play no part, since people leave them out."""
        question = self._question
        for phrase in islice(_distinct(_question_phrases(question)), MAX_PHRASES):
            at = question.words.index(phrase[0])
            before, after = question.text[: phrase[0].start], question.text[phrase[-1].stop :]
            own = {
                "starts a phrase": phrase[0].gap == APART,
                "ends a phrase": _gap_at(question.words, at + len(phrase)) == APART,
                "first is a name": phrase[0].name_share,
                "last is a name": phrase[-1].name_share,
                "is one of two": before.lower().endswith((" or ", " and "))
                or after.lower().startswith((" or ", " and ")),
                "share of the question": self._pool.cover(word.stem for word in phrase),
                "best chunk holds it": self._likely[0].text.share_of(phrase),
                "any chunk holds it": max(each.text.share_of(phrase) for each in self._likely),
            }
            yield Lead(question.quote(phrase), phrase), self._of(phrase, None) | own

    def bridges(self) -> Iterator[Proposal]:
        for rank, anchor in enumerate(self._likely[:BRIDGE_ANCHORS]):
            if not rank or anchor.chance >= MIN_ANCHOR_CHANCE:
                yield from self._bridges_of(anchor, rank)

    def _bridges_of(self, anchor: Candidate, rank: int) -> Iterator[Proposal]:
        text, question = anchor.text, self._question
        places = {word.start: at for at, word in enumerate(text.words)}
        covers = {number: self._pool.cover(stems) for number, stems in text.sentences.items()}
        # A cue is a word of the question that leads up to the bridge, as "directed" does.
        opening = {word.stem for word in text.opening}
        spelt = {it.stem: question.quote([it]) for it in question.words if it.stem not in opening}
        cues, roles = _related(spelt.keys()), _related(spelt.keys() & self._roles)
        is_cased = any(word.is_capitalised and word.gap != APART for word in text.words)
        shared = {
            "anchor's chance": anchor.chance,
            "anchor's log chance": math.log(anchor.chance + 0.01),
            "anchor's rank": rank,
            "anchor's cover": anchor.match["cover"],
            "anchor is asked about": anchor.match["opening is asked"],
            "anchor has the role": not roles.isdisjoint(text.stems),
            "words beyond the role": min(len(spelt.keys() - self._roles), 3),
            "anchor lacks": math.log1p(len(question.stems - text.stems)),
        }
        rest = self._rest(anchor)
        new = (it for it in _chunk_phrases(text, question, is_cased) if question.share_of(it) < 1)
        for number, phrase in enumerate(islice(_distinct(new), MAX_PHRASES)):
            at, sentence = places[start := phrase[0].start], phrase[0].sentence
            before = _near(text.words[max(0, at - CUE_WORDS) : at][::-1], sentence)
            after = _near(text.words[at + len(phrase) :][:CUE_WORDS], sentence)
            is_name = [it.is_capitalised if is_cased else it.name_share for it in phrase]
            own = {
                "cue before": _nearness(before, cues),
                "cue after": _nearness(after, cues),
                "role before": _nearness(before, roles),
                "role after": _nearness(after, roles),
                "sentence has the role": not roles.isdisjoint(text.sentences[sentence]),
                "follows a link": bool(_BY.search(text.text, max(0, start - 8), start)),
                "is in brackets": text.text.rfind("(", 0, start) > text.text.rfind(")", 0, start),
                "sentence's cover": covers[sentence],
                "sentence's cues": self._pool.cover(text.sentences[sentence] & cues),
                "sentence, behind the best": max(covers.values()) - covers[sentence],
                "earlier phrases": math.log1p(number),
                "is a name": sum(is_name) / len(phrase),
                "has a number": any(word.form.isdigit() for word in phrase),
                "starts a phrase": phrase[0].gap == APART,
                "ends a phrase": _gap_at(text.words, at + len(phrase)) == APART,
                "is the anchor's subject": text.is_about(phrase),
                "opens the anchor": not at,
                "partly asked": question.share_of(phrase),
            }
            name, said = text.quote(phrase), [spelt[it] for it in before if it in spelt]
            # Said twice, the name outweighs the other words in the query's embedding.
            query = " ".join([name, *dict.fromkeys(said), *rest, name]) if said or rest else name
            yield Lead(query, phrase, anchor), self._of(phrase, anchor) | shared | own

    def _rest(self, anchor: Candidate) -> list[str]:
        """Return the words of the question that the next chunk of a chain should hold."""
        met = set(anchor.text.stems)
        for each in self._likely:
            if each.match["opening is named"]:
                met.update(word.stem for word in each.text.opening)
        words = [word for word in self._question.words if word.stem not in met]
        if self._shared["choice"]:  # the other side's name would lead away
            words = [word for word in words if word.name_share < 0.5]
        kept = set(words[:MAX_QUERY_WORDS])
        return list(map(self._question.quote, phrases(self._question.words, kept.__contains__)))

    def _of(self, phrase: Phrase, anchor: Candidate | None) -> Features:
        others = [it for it in self._likely if it is not anchor and it.text.share_of(phrase) > 0.5]
        holders = [each for each in others if each.text.holds(phrase)]
        return self._shared | {
            "weight": math.log1p(weight_of(phrase)),
            "rarest word": max(word.rarity for word in phrase),
            "commonest word": min(word.rarity for word in phrase),
            "name share": sum(word.name_share for word in phrase) / len(phrase),
            "one word": len(phrase) == 1,
            "has its chunk": max((it.text.is_about(phrase) for it in others), default=0),
            "has a likely chunk": max(
                (it.chance * it.text.is_about(phrase) for it in others), default=0
            ),
            "opens a chunk": any(it.text.opening[0].form == phrase[0].form for it in holders),
            "mentions": math.log1p(len(holders)),
        }


def _question_phrases(question: Text) -> Iterator[Phrase]:
    words = question.words
    for side in _SIDE.finditer(question.text.lower()):
        if own := [word for word in words if side.start() <= word.start < side.end()]:
            yield own[:MAX_PHRASE_WORDS]
    yield from phrases(words, _may_be_a_name, LINKED)
    yield from (runs := list(phrases(words, lambda _: True)))
    yield from phrases(words, lambda _: True, LINKED)
    # A name may follow a word for its kind, as in "film Harbour Lights", or hold function words.
    yield from (run[1:] for run in runs if len(run) > 2)
    yield from ([*one, *other] for one, other in pairwise(runs))


def _chunk_phrases(text: Text, question: Text, is_cased: bool) -> list[Phrase]:
    """Return the names, and the other runs of words that the question lacks, in their order."""
    is_name = (lambda word: word.is_capitalised) if is_cased else _may_be_a_name
    found = [
        *phrases(text.words, is_name, LINKED),
        *phrases(text.words, lambda word: word.stem not in question.stems, TIGHT),
    ]
    return sorted((it[:MAX_PHRASE_WORDS] for it in found), key=lambda it: it[0].start)


def _may_be_a_name(word: Word) -> bool:
    return word.name_share >= 0.4


def _distinct(found: Iterator[Phrase]) -> Iterator[Phrase]:
    seen = set()
    for phrase in found:
        forms = tuple(word.form for word in phrase)
        if forms not in seen and weight_of(phrase) >= MIN_PHRASE_WEIGHT:
            seen.add(forms)
            yield phrase


def _related(asked: Set[str]) -> frozenset[str]:
    return frozenset(asked).union(*(each for each in _RELATIONS if each & asked))


def _gap_at(words: Phrase, at: int) -> int:
    return words[at].gap if at < len(words) else APART


def _near(words: Phrase, sentence: int) -> list[str]:
    return [word.stem for word in words if word.sentence == sentence]


def _nearness(stems: list[str], cues: frozenset[str]) -> float:
    return next((1 / (1 + at) for at, stem in enumerate(stems) if stem in cues), 0)
