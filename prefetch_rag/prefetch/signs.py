"""An answer's words show signs of a need, whatever the model's entropy.

A small model is often sure of what it invents. The strongest sign is therefore a name that the
answer has just brought up and that no chunk is about, since something will be said of it next.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.chains.leads import INDIRECT
from prefetch_rag.prefetch.chains.pool import MAX_CHUNK_CHARACTERS, MAX_QUESTION_CHARACTERS
from prefetch_rag.prefetch.chains.text import APART, LINKED, Phrase, Text, phrases, weight_of
from prefetch_rag.prefetch.gap import MIN_LACKING
from prefetch_rag.prefetch.prospects import Prospects
from prefetch_rag.prefetch.query import RECENT_CHARACTERS, make_query, open_part, parts_of

# A chunk is about a name from this prominence on, and may join for it if it has this share of it.
ABOUT, MIN_SHARE = 0.5, 0.6
MAX_JOINED = 2
# A name with less weight, such as "American" or "March", is the subject of no one chunk.
MIN_NAME_WEIGHT = 0.9
# A name is due this many tokens after the one that ends it. A fact about it seldom comes sooner.
DUE_TOKENS = 1
MIN_BEGUN_CHARACTERS, MIN_SUPPORTED_WORDS = 4, 3
# Behind a name, these leave it open: "Duke of", "Anne-", "J."
_OPEN = re.compile(r"\s*(?:of|of the|the|[-&'\u2019])?\s*")


class Signs(NamedTuple):
    """This holds what the words say just before one token is picked."""

    name: str = ""
    """The answer is writing this name or has just written it, and no chunk is about it."""
    is_due: bool = False
    """The answer is about to say something of that name, so this token is a need."""
    lacking: float = 0.0
    """No chunk has this share of the words of the open question, which was not fetched for yet."""
    is_supported: bool = False
    """One chunk has every word of the sentence so far."""
    gain: float = 0.0
    """This is the chance that a fetch, for the name if there is one, brings a needed chunk."""

    def as_features(self) -> list[float]:
        gain = math.log(self.gain + 0.01)
        return [bool(self.name), self.is_due, self.lacking, self.is_supported, gain]


class SignReader:
    """This reads one answer as it grows. It must be given the text before each token in turn."""

    def __init__(self, question: str, texts: Iterable[str], sent: Sequence[str] = ()) -> None:
        self._whole_question = question
        self._question = question[-MAX_QUESTION_CHARACTERS:]
        self._parsed = cache(Text)
        """This parses each chunk, and each part of the question, once."""
        self._prospects = Prospects(self._parsed)
        self._asked = self._parsed(self._question)
        self._chunks: list[Text] = []
        self._stems: set[str] = set()
        self._known = set(map(self._asked.quote, _names(self._asked)))
        self._met: set[str] = set()
        self._waiting, self._tokens_left = "", 0
        self._searched = set(sent)
        self.add(texts, sent)

    def add(self, texts: Iterable[str], sent: Iterable[str] = ()) -> None:
        """Take note of chunks that have joined the prompt, and of the queries that were `sent`."""
        self._prospects.add(cut := [each[:MAX_CHUNK_CHARACTERS] for each in texts], sent)
        for text in map(self._parsed, cut):
            self._chunks.append(text)
            self._stems |= text.stems
            self._known.update(map(text.quote, _names(text)))

    def read(self, answer: str) -> Signs:
        recent = Text(answer[-RECENT_CHARACTERS:])
        sentence = recent.sentences[recent.words[-1].sentence] if recent.words else set()
        is_supported = len(sentence) >= MIN_SUPPORTED_WORDS and any(
            sentence <= each.stems for each in self._chunks
        )
        part, (name, is_due) = open_part(self._question, answer), self._name(recent)
        lacking = 0 if part in self._searched else self._lacking(part)
        return Signs(name, is_due, lacking, is_supported, self._gain(part, name))

    def _lacking(self, part: str) -> float:
        asked = self._parsed(part).words
        lacked = weight_of([word for word in asked if word.stem not in self._stems])
        return lacked and lacked / weight_of(asked)

    def _gain(self, part: str, name: str) -> float:
        """Among several questions, a name counts if this has a hop or a later one lacks a chunk."""
        if not (name and (parts := parts_of(self._question))):
            return self._prospects.gain(part, name)
        later = [it for it in parts[parts.index(part) + 1 :] if self._lacking(it) >= MIN_LACKING]
        may_be_asked_about = later or INDIRECT.search(part.casefold())
        return self._prospects.gain(" ".join([part, *later]), name) if may_be_asked_about else 0

    def query(self, name: str, answer: str) -> str:
        """Return a fetch's query. A name stands around the question's words that no chunk has."""
        if not name:
            return make_query(open_part(self._whole_question, answer), answer)
        asked, own = self._parsed(open_part(self._question, answer)), Text(name).stems
        rest = phrases(asked.words, lambda it: it.stem not in self._stems and it.stem not in own)
        return f"{name} {words} {name}" if (words := " ".join(map(asked.quote, rest))) else name

    def _name(self, recent: Text) -> tuple[str, bool]:
        """Return the name that is open at the end of the answer, and whether it is due."""
        if name := self._waiting:
            self._tokens_left -= 1
            self._waiting = name if self._tokens_left else ""
            return name, not self._tokens_left
        if not (last := next(reversed(list(_names(recent, 0))), None)):
            return "", False
        name, behind = recent.quote(last), recent.text[last[-1].stop :]
        if _OPEN.fullmatch(behind) or (behind == "." and len(last[-1].form) <= 2):
            return self._completed(name), False
        if not self._is_new(last):
            return "", False
        self._met.update(word.form for word in last)
        self._waiting, self._tokens_left = name, DUE_TOKENS
        return name, False

    def _completed(self, begun: str) -> str:
        """Foresee a name by the only one in the prompt that begins so, to gain a few tokens."""
        whole = [each for each in self._known if each.startswith(begun)]
        is_clear = len(whole) == 1 and len(begun) >= MIN_BEGUN_CHARACTERS
        return whole[0] if is_clear and self._is_new(Text(whole[0]).words) else ""

    def _is_new(self, name: Phrase) -> bool:
        if weight_of([word for word in name if word.form not in self._met]) < MIN_NAME_WEIGHT:
            return False
        # The question was retrieved for, so a mention of one of its names is all there is to get.
        if self._asked.holds(name) and any(each.holds(name) for each in self._chunks):
            return False
        return all(each.is_about(name) < ABOUT for each in self._chunks)


def chunks_for(name: str, found: list[Chunk]) -> list[Chunk]:
    """Return what may join of a fetch: for a name, the few chunks that are most about it."""
    if not name:
        return found
    phrase, texts = Text(name).words, {it: Text(it.text[:MAX_CHUNK_CHARACTERS]) for it in found}
    holders = [it for it, text in texts.items() if text.share_of(phrase) >= MIN_SHARE]
    return sorted(holders, key=lambda it: -texts[it].is_about(phrase))[:MAX_JOINED]


def _names(text: Text, least_weight: float = MIN_NAME_WEIGHT) -> Iterator[Phrase]:
    """Yield the runs of capitalised words, without an ordinary word that only opens a sentence."""
    for run in phrases(text.words, lambda word: word.is_capitalised, LINKED):
        is_ordinary = run[0].gap == APART and run[0].name_share < 0.2
        if (name := run[is_ordinary:]) and weight_of(name) >= least_weight:
            yield name
