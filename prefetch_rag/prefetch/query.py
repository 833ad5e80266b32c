"""What to ask the retriever in the middle of an answer."""

import re

RECENT_CHARACTERS = 200
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[\n\u3002\uff01\uff1f])")
# A sentence with fewer words than this does not say yet what it is about.
MIN_WORDS = 4


def make_query(question: str, answer: str) -> str:
    """The question and the sentence being written."""
    sentences = [
        each.strip() for each in _SENTENCE_BREAK.split(answer[-RECENT_CHARACTERS:].strip())
    ]
    recent = sentences[-1:] if len(sentences[-1].split()) >= MIN_WORDS else sentences[-2:]
    return " ".join([question, *recent]).strip()
