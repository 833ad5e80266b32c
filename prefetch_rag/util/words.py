"""These functions find the words, names and sentences of a text without a model."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import regex

STEM_LETTERS = 5
FUNCTION_WORDS = frozenset({
    "a", "about", "according", "after", "all", "also", "although", "an", "and", "answer", "any",
    "are", "as", "at", "be", "because", "been", "before", "being", "between", "both", "but", "by",
    "can", "could", "did", "do", "does", "during", "each", "for", "from", "had", "has", "have",
    "he", "her", "here", "him", "his", "how", "however", "i", "if", "in", "into", "is", "it", "its",
    "many", "me", "much", "my", "no", "not", "of", "on", "or", "other", "our", "s", "she", "should",
    "since", "so", "some", "such", "than", "that", "the", "their", "them", "then", "there", "these",
    "they", "this", "those", "to", "under", "was", "we", "were", "what", "when", "where", "which",
    "while", "who", "whom", "whose", "why", "will", "with", "would", "yes", "you", "your",
})  # fmt: skip
# These may stand inside a name.
_LINKS = frozenset({"of", "the", "de", "da", "del", "di", "du", "la", "le", "van", "von", "der"})
# `regex` follows Unicode's rules: a word includes its vowel signs, and `\X` is one character as a
# reader sees it. In these scripts nothing marks the end of a word, so each character counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Line_Break=Complex_Context}"
WORD = regex.compile(rf"(?=[{UNSPACED}])\X|[^\W_{UNSPACED}]+")
# Korean has spaces, but writes its particles as part of the word before them.
_TERM = regex.compile(rf"([{UNSPACED}\p{{Hangul}}]+)|([^\W{UNSPACED}\p{{Hangul}}]+)")
# Writers of Arabic and Hebrew may leave these marks out, and joiners only change how a word looks.
_OPTIONAL = regex.compile(r"[\p{Mn}&&[\p{scx=Arab}\p{scx=Hebr}]]|[\u0640\u200d\xad]", regex.V1)
_LEFT_OUT = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}]\p{Mn}*)\p{Mn}|^[\u0648\u0628]?\u0627\u0644(?=...)"
)
_INSIDE_A_NAME = re.compile(r"[ '\u2019-]| & ")
_SENTENCE_BREAK = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:St|Dr|Mr|Jr|No)\.)\s+(?![a-z])|(?<=[\n\u3002\uff01\uff1f])"
)


def search_terms(text: str) -> list[str]:
    """Return a text's words for a keyword search.

    Where a script does not mark its words, each character and each pair of them is a term. A
    word is also found without its accents, or without the Arabic article.
    """
    if not text.isascii():
        text = _OPTIONAL.sub("", unicodedata.normalize("NFKC", text)).replace("\u200c", " ")
    terms: list[str] = []
    for run, word in _TERM.findall(text.casefold()):
        if word:
            terms += [word] if word.isascii() else dict.fromkeys([word, _bare(word)])
        else:
            characters = regex.findall(r"\X", run)
            terms += [*characters, *map("".join, pairwise(characters))]
    return terms


@lru_cache(maxsize=2**14)
def _bare(word: str) -> str:
    return unicodedata.normalize("NFC", _LEFT_OUT.sub("", unicodedata.normalize("NFD", word)))


@lru_cache(maxsize=2**14)
def stem(word: str) -> str:
    """Drop a word's case, accents and ending, so that "Director" meets "directed"."""
    letters = unicodedata.normalize("NFKD", word.casefold())
    plain = "".join(each for each in letters if not unicodedata.combining(each))
    return plain if plain.isdigit() else plain.removesuffix("s")[:STEM_LETTERS]


def stems(text: str) -> list[str]:
    """Return the stems of the words that carry meaning."""
    return [stem(word) for word in WORD.findall(text) if word.lower() not in FUNCTION_WORDS]


def sentences(text: str) -> list[str]:
    return [each for each in map(str.strip, _SENTENCE_BREAK.split(text)) if each]


def names(sentence: str) -> Iterator[slice]:
    """Yield the place of each run of capitalised words."""
    run: list[regex.Match[str]] = []
    for word in WORD.finditer(sentence):
        if run:
            gap = sentence[run[-1].end() : word.start()]
            is_initial = len(run[-1][0]) == 1 and gap in (".", ". ")
            if not (is_initial or _INSIDE_A_NAME.fullmatch(gap)) or not _goes_on(word[0]):
                yield from _trimmed(run)
                run = []
        if run or word[0][0].isupper():
            run.append(word)
    yield from _trimmed(run)


def _goes_on(word: str) -> bool:
    return word[0].isupper() or word in _LINKS


def _trimmed(run: list[regex.Match[str]]) -> Iterator[slice]:
    telling = [
        word for word in run if word[0] not in _LINKS and word[0].lower() not in FUNCTION_WORDS
    ]
    if telling:
        yield slice(telling[0].start(), telling[-1].end())
