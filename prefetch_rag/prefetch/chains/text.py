"""A text is read as weighted words and phrases, in any script and with or without capitals."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

import regex

from prefetch_rag.util.words import FUNCTION_WORDS, UNSPACED, stem

MAX_PHRASE_WORDS = 6
# These may stand between two words of one phrase.
_LINKS = frozenset({"of", "the", "s"})
# These are Chinese function words of one character, and the syllables in which Japanese writes its
# own.
_PARTICLES = r"的了是在和与及或由于为被把将从其这那哪什么谁吗呢有个也而并他她它\p{Hiragana}"
_RUN = rf"[[{UNSPACED}\p{{Hangul}}]--[{_PARTICLES}]]"
_TOKEN = regex.compile(
    rf"({_RUN}+)|([^\W_{UNSPACED}\p{{Hangul}}]+)|([.!?](?=\s)|[\n\u3002\uff01\uff1f])"
    r"|[^\s_'\u2019&\u00b7\u30fb.-]",
    regex.V1,
)
# Neighbouring pairs of characters overlap, so each says about half as much as a word.
PAIR_RARITY = 0.5
# A word that the table lacks may be a function word of another language, if it is short.
RARE_LETTERS = 6
TIGHT, LINKED, APART = range(3)


class Word(NamedTuple):
    """This is a word that carries meaning, or a pair of characters where words are not marked."""

    form: str
    """This is the word without its case and accents."""
    stem: str
    rarity: float
    """This runs from 0, for a word that every text has, to 1."""
    name_share: float
    """This says how often the word is part of a name, however it is written here."""
    is_capitalised: bool
    start: int
    stop: int
    sentence: int
    gap: int
    """This says what parts it from the word before: nothing, a linking word, or more."""


Phrase = Sequence[Word]


class Text:
    """This holds the words of a question or a chunk."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.words = list(_words(text))
        self.stems = frozenset(word.stem for word in self.words)
        self.forms = {word.form: word.rarity for word in self.words}

    @cached_property
    def pairs(self) -> frozenset[tuple[str, str]]:
        """Return each two forms that follow one another."""
        return frozenset(pairwise(word.form for word in self.words))

    @cached_property
    def sentences(self) -> dict[int, set[str]]:
        """Return the stems of each sentence."""
        found: dict[int, set[str]] = {}
        for word in self.words:
            found.setdefault(word.sentence, set()).add(word.stem)
        return found

    @cached_property
    def opening(self) -> Phrase:
        """Return the first phrase, which often names the subject."""
        return next(phrases(self.words, lambda _: True, LINKED), ())[:MAX_PHRASE_WORDS]

    @cached_property
    def prominence(self) -> dict[str, float]:
        """Say of each form how much the text is about it: it comes early, or it comes often."""
        counts = Counter(word.form for word in self.words)
        places = {word.form: at for at, word in reversed(list(enumerate(self.words)))}
        return {it: max(4 / (4 + at), 1 - 1 / counts[it] ** 0.5) for it, at in places.items()}

    def quote(self, phrase: Phrase) -> str:
        return self.text[phrase[0].start : phrase[-1].stop]

    def share_of(self, phrase: Phrase) -> float:
        """Return the weighted share of a phrase's words that this text holds."""
        held = sum(word.rarity for word in phrase if word.form in self.forms)
        return held and held / weight_of(phrase)

    def holds(self, phrase: Phrase) -> bool:
        """Say whether this text has a phrase's words, and has them in that order."""
        forms = [word.form for word in phrase]
        return forms[0] in self.forms and self.pairs.issuperset(pairwise(forms))

    def is_about(self, phrase: Phrase) -> float:
        """Return the weighted mean prominence that a phrase's words have in this text."""
        held = sum(word.rarity * self.prominence.get(word.form, 0) for word in phrase)
        return held and held / weight_of(phrase)


def weight_of(phrase: Phrase) -> float:
    return sum(word.rarity for word in phrase)


def phrases(words: Phrase, belongs: Callable[[Word], bool], gap: int = TIGHT) -> Iterator[Phrase]:
    """Yield each run of words that belong, and that no more than `gap` parts."""
    run: list[Word] = []
    for word in words:
        is_in = belongs(word)
        if run and (word.gap > gap or not is_in):
            yield run
            run = []
        if is_in:
            run.append(word)
    if run:
        yield run


def _words(text: str) -> Iterator[Word]:
    sentence, gap, last = 0, APART, ""
    for token in _TOKEN.finditer(text):
        (run, word, end), (start, stop) = token.groups(), token.span()
        if run:
            for at in range(max(len(run) - 1, 1)):
                pair = run[at : at + 2]
                place = start + at, start + at + len(pair)
                yield Word(pair, pair, PAIR_RARITY * len(pair) / 2, 1, False, *place, sentence, gap)
                gap = TIGHT
        elif word and (entry := _entry(word))[0] not in FUNCTION_WORDS:
            yield Word(*entry, word[0].isupper(), start, stop, sentence, gap)
            gap = TIGHT
        elif word:
            gap = max(gap, LINKED if entry[0] in _LINKS else APART)
        elif not (end == "." and 0 < len(last) <= 2 and last.isalpha()):  # that is an initial
            sentence, gap = sentence + bool(end), APART
        last = word or ""


@lru_cache(maxsize=2**15)
def _entry(word: str) -> tuple[str, str, float, float]:
    letters = unicodedata.normalize("NFKD", word.casefold())
    form = "".join(each for each in letters if not unicodedata.combining(each))
    unknown = min(1, (1 + len(form)) / RARE_LETTERS), float(not form.isdigit())
    rarity, name_share = common_words().get(form, unknown)
    return form, stem(form) if form.isalpha() else form, rarity, name_share


@cache
def common_words() -> dict[str, tuple[float, float]]:
    """Return the rarity of each common English word, and how often it is part of a name."""
    table = files("prefetch_rag.prefetch") / "weights/words.json"
    words: dict[str, tuple[float, float]] = json.loads(table.read_bytes())["words"]
    return words
