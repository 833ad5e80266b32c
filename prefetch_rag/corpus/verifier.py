"""The verifier checks an answer's figures and names against its sources."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from prefetch_rag.corpus.placement import Placement
from prefetch_rag.errors import PrefetchRagError

_SCALE = r"\s?(?:%|per\s?cent|thousand|[mb]illion|trillion)|(?:[KMB]|k|bn)\b"
_FIGURE = re.compile(rf"(\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)?)({_SCALE})?")
_SAME_SCALE = {"pe": "%", "th": "k", "mi": "m", "bi": "b", "bn": "b"}
_WORD = re.compile(r"[^\W\d_]+")
_LIST_NUMBER = re.compile(r"^\s*\d{1,2}[.)]\s", re.MULTILINE)
_SENTENCE_BREAK = re.compile(r"[.!?:]+[\"')*]*\s+|\n")
_NUMBER_WORDS = re.split(
    " ",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty",
)
# A capital letter does not make these words a name, even before one.
_OPENERS = re.compile(
    r"i|the|an?|yes|no|in|on|at|by|for|from|to|of|as|with|both|after|before|during|since|when"
    r"|while|although|because|if|and|but|so|this|these|it|he|she|they|under|unlike|like"
)


class Verdict(BaseModel):
    supported: bool
    unsupported: list[str]
    """No source holds these figures and names. If there are none, this repeats `misplaced`."""
    misplaced: list[str] = []
    """The sources hold these words of the claim, but not where they speak of the question."""


def verify(answer: str, sources: Iterable[Any], question: str = "") -> Verdict:
    """Check an answer against its sources, which are strings, Documents or nodes.

    Each figure and name in the answer must stand in a source or in the question, and the answer's
    claim must stand near the question's words in some source.
    """
    texts = [sources] if isinstance(sources, str) else list(map(_text_of, sources))
    known = unicodedata.normalize("NFKC", "\n".join([question, *texts]))
    words = {_plain(word) for word in _WORD.findall(known)}
    figures = {_figure(match) for match in _FIGURE.finditer(known)}
    figures |= {(number, "") for number, _ in figures}
    figures |= {(str(value), "") for value, word in enumerate(_NUMBER_WORDS) if word in words}

    claims = _LIST_NUMBER.sub("", unicodedata.normalize("NFKC", answer))
    missing = [match[0] for match in _FIGURE.finditer(claims) if _figure(match) not in figures]
    missing += [name for name in _names(claims) if _plain(name) not in words]
    # Several questions have their answers in several places.
    misplaced = (
        [] if missing or question.count("?") > 1 else Placement(question, texts).misplaced(claims)
    )
    return Verdict(
        supported=not (missing or misplaced),
        unsupported=list(dict.fromkeys(missing or misplaced)),
        misplaced=misplaced,
    )


def _text_of(source: Any) -> str:
    for text in (source, getattr(source, "page_content", None), getattr(source, "text", None)):
        if isinstance(text, str):
            return text
    raise PrefetchRagError(f"a source must be text, a Document or a node, not {type(source)}")


def _figure(match: re.Match[str]) -> tuple[str, str]:
    """Return a number and its scale, such as per cent or millions, each in one spelling."""
    scale = (match[2] or "").strip().lower()[:2]
    whole, _, fraction = match[1].replace(",", "").partition(".")
    return f"{whole.lstrip('0') or 0}.{fraction.rstrip('0')}".rstrip("."), _SAME_SCALE.get(
        scale, scale
    )


def _plain(word: str) -> str:
    """Drop a word's case, its accents and the s of a plural."""
    letters = unicodedata.normalize("NFKD", word.casefold())
    return "".join(each for each in letters if not unicodedata.combining(each)).removesuffix("s")


def _names(text: str) -> Iterator[str]:
    for sentence in _SENTENCE_BREAK.split(text):
        words = _WORD.findall(_FIGURE.sub("0", sentence))
        for at, word in enumerate(words):
            # A sentence's first word is a name only if it stands alone or a name goes on after it.
            may_be_name = at > 0 or len(words) == 1 or words[1][0].isupper()
            if may_be_name and word[0].isupper() and not _OPENERS.fullmatch(word.lower()):
                yield word
