"""What to ask the retriever in the middle of an answer."""

import re

RECENT_CHARACTERS = 200
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[\n\u3002\uff01\uff1f])")
# A sentence with fewer words than this does not say yet what it is about.
MIN_WORDS = 4
# The generator's confidence in its query.
FOCUSED, VARIED = 0.8, 0.5


def make_query(question: str, answer: str) -> str:
    """The question and the sentence being written."""
    sentences = [
        each.strip() for each in _SENTENCE_BREAK.split(answer[-RECENT_CHARACTERS:].strip())
    ]
    recent = sentences[-1:] if len(sentences[-1].split()) >= MIN_WORDS else sentences[-2:]
    return " ".join([question, *recent]).strip()


def plain_queries(question: str, answer: str) -> list[str]:
    return [make_query(question, answer)]


def queries_around(guess: str, confidence: float, question: str, answer: str) -> list[str]:
    """A generated query alone, beside a variant, or added to the plain one, as trust falls."""
    broad = f"{make_query(question, answer)} {guess}".strip()
    if not guess or confidence < VARIED:
        return [broad]
    return [guess] if confidence > FOCUSED else [guess, broad]
