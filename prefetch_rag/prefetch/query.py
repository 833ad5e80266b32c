"""These functions write the query for a fetch in the middle of an answer."""

import re
from collections import Counter

RECENT_CHARACTERS = 200
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[\n\u3002\uff01\uff1f])")
# A sentence with fewer words than this does not say yet what it is about.
MIN_WORDS = 4
# No part ends at the question mark of a title in quotes or brackets.
_PART_BREAK = re.compile(r"(?<=[?\uff1f])(?![\"'\u2019\u201d\u00bb)])|\n(?= *\d+[.)] )")
_PART = re.compile(r"\d+[.)] .*|.*[?\uff1f]", re.DOTALL)
_CLAUSE_BREAK = re.compile(r"(?:[,;] and|;) (?=(?:wh(?:at|o|en|ere|y|ich)|how) )")
# No sentence ends behind the number of a list's item.
_ANSWER_BREAK = re.compile(r"(?<=[.!?])(?<!^\d\.)(?<!^\d\d\.)\s|[\n\u3002]", re.MULTILINE)
_TELLING_WORD = re.compile(r"\d+|\w{4,}")
# These are thresholds on the generator's confidence in its query.
FOCUSED, VARIED = 0.8, 0.5


def parts_of(question: str) -> list[str]:
    """Split a text that holds several questions. A single question gives an empty list."""
    parts = [it for it in map(str.strip, _PART_BREAK.split(question)) if _PART.fullmatch(it)]
    parts = [clause for part in parts or [question] for clause in _CLAUSE_BREAK.split(part)]
    return parts if len(parts) > 1 else []


def open_part(question: str, answer: str) -> str:
    """Return the part of a question that the answer is at, or comes to next."""
    if not (parts := parts_of(question)):
        return question
    words = [set(_TELLING_WORD.findall(part.lower())) for part in parts]
    uses = Counter(word for each in words for word in each)
    at, is_at = -1, False
    # The last is the sentence being written, and empty if one has just ended.
    for sentence in _ANSWER_BREAK.split(f"{answer} "):
        said = {word for word in _TELLING_WORD.findall(sentence.lower()) if uses[word] == 1}
        if is_at := bool(said):
            at = max(range(len(parts)), key=lambda each: len(said & words[each]))
    return parts[at if is_at else min(at + 1, len(parts) - 1)]


def make_query(question: str, answer: str) -> str:
    """Join the question and the sentence that is being written."""
    sentences = [
        each.strip() for each in _SENTENCE_BREAK.split(answer[-RECENT_CHARACTERS:].strip())
    ]
    recent = sentences[-1:] if len(sentences[-1].split()) >= MIN_WORDS else sentences[-2:]
    return " ".join([question, *recent]).strip()


def plain_queries(question: str, answer: str) -> list[str]:
    return [make_query(question, answer)]


def queries_around(guess: str, confidence: float, question: str, answer: str) -> list[str]:
    """Use a generated query alone if it is trusted, and lean on the plain one as trust falls."""
    broad = f"{make_query(question, answer)} {guess}".strip()
    if not guess or confidence < VARIED:
        return [broad]
    return [guess] if confidence > FOCUSED else [guess, broad]
