"""A question may lean on the turns before it, and is then searched with their subject.

This is decided from the words alone. Having the model rewrite the question would delay every
answer, and small models do it badly.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.model.text.chat import Message
from prefetch_rag.util.words import names, sentences, stems

Rank = Callable[[str, int], list[Passage]]

# The "there" of "is there" and "there are" points to nothing.
_THERE = r"(?<!\b[Ii]s )(?<!\b(?:[Aa]re|[Ww]as) )(?<!\b[Ww]ere )[Tt]here(?! (?:is|are|was|were)\b)"
_PRONOUN = re.compile(
    rf"\b(?:[Ii]ts?|[Tt]h(?:ey|em|eir|is|at|ese|ose)|{_THERE}|[Hh](?:e|im|is|er)|[Ss]he)\b"
)
# A question with a pronoun, no name and at most this many telling words has no subject of its own.
FEW_WORDS = 3
REPLY_NAMES = 3
# These bound the work.
TURN_CHARACTERS, TURNS = 1000, 20


class Searches(NamedTuple):
    queries: list[str]
    subjects: Sequence[str] = ()
    """These are the subjects of the earlier turns, if the question has none of its own."""

    def run(self, search: Rank, count: int) -> tuple[list[Passage], Rank]:
        """Return each query's best passages in turn, and the search for any further fetch.

        Both leave out the documents that never mention a subject, unless no passage does. A small
        model would take "it" to mean whatever those documents are about.
        """
        rankings = [search(query, count) for query in self.queries]
        ranked = dict.fromkeys(chain.from_iterable(zip_longest(*rankings)))
        found = [each for each in ranked if each][:count]
        if not (about := self._on_the_subject(found, [])):
            return found, search
        return about, lambda query, count: self._on_the_subject(search(query, count), about)

    def _on_the_subject(self, found: list[Passage], known: list[Passage]) -> list[Passage]:
        subjects = [set(stems(each)) for each in self.subjects]
        documents = {
            each.document_id
            for each in known + found
            if any(subject <= set(stems(each.titled_text)) for subject in subjects)
        }
        return [each for each in found if each.document_id in documents]


def searches_for(messages: Sequence[Message]) -> Searches:
    """Return one or two queries for the last user message of a chat.

    A question that names its subject is searched alone. One that has no subject, such as "When was
    it opened?", gets that of the earlier turns. Any other is searched both ways, since it may or
    may not have changed the subject. The query with the earlier subject then comes first.
    """
    last = max(at for at, each in enumerate(messages) if each.role == "user")
    question, before = messages[last].content.strip(), messages[:last][-TURNS:]
    asked = [each.content[-TURN_CHARACTERS:] for each in before if each.role == "user"]
    if not asked or len(question) > TURN_CHARACTERS or _names_its_subject(question):
        return Searches([question])
    earlier = next((each for each in reversed(asked) if not _has_no_subject(each)), asked[0])
    if not _has_no_subject(question):
        return Searches([_behind([earlier], question), question])
    replies = [each.content[:TURN_CHARACTERS] for each in before if each.role == "assistant"]
    named, said = _names_in(earlier), _names_in("".join(replies[-1:]))[:REPLY_NAMES]
    query = _behind([*(named or [earlier]), *said], question)
    words = [each for each in earlier.split() if stems(each)]
    return Searches([query], [*(named or words), *said])


def _names_in(text: str) -> list[str]:
    """Return a text's names. A sentence's first word has a capital anyway, so it is no name."""
    found = (
        sentence[at]
        for sentence in sentences(text)
        for at in names(sentence)
        if at.start or " " in sentence[at] or len(stems(sentence)) == 1
    )
    return list(dict.fromkeys(found))


def _names_its_subject(question: str) -> bool:
    named = set(stems(" ".join(_names_in(question))))
    return bool(named) and named < set(stems(question)) and not _PRONOUN.search(question)


def _has_no_subject(question: str) -> bool:
    count = len(stems(question))
    is_short = count <= (FEW_WORDS if _PRONOUN.search(question) else 0)
    return is_short and not _names_in(question)


def _behind(subjects: list[str], question: str) -> str:
    """Join them into one question. With two question marks, each part would be looked up."""
    subject = re.sub(r"[?\uff1f\n]+", " ", ", ".join(dict.fromkeys(subjects))).strip()
    return f"{subject}: {question}"
