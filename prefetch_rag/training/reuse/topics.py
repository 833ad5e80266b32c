"""Calibration reads topics, which are related chunks with unlabelled questions about them."""

import inspect
import random
import re
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import bm25s
from semantic_text_splitter import TextSplitter

from prefetch_rag.samples.topics import foreign_topics, sample_topics

CHUNKS = 6
QUESTIONS = 6
CODE_MODULES = ("argparse", "calendar", "csv", "difflib", "shutil", "smtplib", "zipfile")
_ASKING = (
    "What is said about {}?",
    "{} what?",
    "Explain this: {}",
    "Who or what does '{}' refer to?",
    "What are the facts on {}?",
    "tell me about {}",
)
# This maps each form's heading to its lines, and each line to the question that it answers.
_FORMS = {
    "Invoice for {who}": {
        "Amount due: ${big}.": "How much does {who} owe?",
        "Issued on {date}, payable within {small} days.": "When was {who}'s invoice issued?",
        "Order number: {code}.": "What is the order number of {who}?",
        "A discount of {small}% was applied to {small} items.": "What discount did {who} get?",
        "Contact: {name}, extension {big}.": "Who is the contact for {who}?",
    },
    "The {who} pump": {
        "It weighs {small} kg and draws {big} watts.": "How much does the {who} pump weigh?",
        "The warranty lasts {small} months.": "How long is the {who} pump's warranty?",
        "It was designed by {name} and launched on {date}.": "Who designed the {who} pump?",
        "Spare filters have the part number {code}.": "Which filter fits the {who} pump?",
        "The list price is {big} euros.": "What does the {who} pump cost?",
    },
    "Clinic notes: patient {who}": {
        "Admitted on {date} to ward {small}.": "When was {who} admitted?",
        "The attending doctor was {name}.": "Which doctor attended {who}?",
        "The dose was raised to {big} mg a day.": "What dose does {who} take?",
        "The patient is {small} years old and does not smoke.": "How old is {who}?",
        "File reference {code}; follow-up on {date}.": "When is the follow-up of {who}?",
    },
    "Match report, {who} United": {
        "A crowd of {big} came on {date}.": "How many people watched {who} United?",
        "{name} scored in minute {small}.": "Who scored for {who} United?",
        "The side kept the ball for {small}% of the time.": "What was {who}'s possession?",
        "The club now has {small} points.": "How many points has {who} United?",
        "Tickets for the next game go on sale on {date}.": "When does {who} sell tickets?",
    },
}
_SYLLABLES = ("bar", "den", "fel", "gor", "ka", "lin", "mar", "no", "pel", "ris", "tan", "vi")
_MONTHS = ("January", "March", "May", "July", "August", "November", "December")


class Topic(NamedTuple):
    chunks: list[str]
    questions: list[str]


def cut_question(text: str, draw: random.Random) -> str:
    """Ask about a few words of the text, or a few characters where it has no spaces."""
    words = re.findall(r"\S{1,20}\s*", text)
    start = draw.randrange(max(1, len(words) - 6))
    phrase = " ".join("".join(words[start : start + draw.randint(2, 6)]).split())
    return draw.choice(_ASKING).format(phrase[:60].strip(".,;:"))


def with_cut_questions(chunks: list[str], draw: random.Random, known: Sequence[str] = ()) -> Topic:
    cut = (cut_question(draw.choice(chunks), draw) for _ in range(QUESTIONS - len(known)))
    return Topic(chunks, [*known, *cut])


class Corpus:
    """A keyword search groups a corpus's chunks as a retriever would."""

    def __init__(self, chunks: Sequence[str]) -> None:
        self._chunks = list(dict.fromkeys(chunks))
        self._index = bm25s.BM25()
        # Each gets a common word, because the index cannot be made without any.
        words = bm25s.tokenize([f"{it} chunk" for it in self._chunks], show_progress=False)
        self._index.index(words, show_progress=False)

    def search(self, query: str) -> list[str]:
        words = bm25s.tokenize([f"{query} chunk"], show_progress=False)
        found, _ = self._index.retrieve(
            words, k=min(CHUNKS, len(self._chunks)), show_progress=False
        )
        return [self._chunks[at] for at in found[0]]

    def topic(self, draw: random.Random) -> Topic:
        return with_cut_questions(self.search(draw.choice(self._chunks)[:200]), draw)


def sample_topic(draw: random.Random) -> Topic:
    topic = draw.choice(sample_topics())
    chunks = [passage.strip() for passage in topic["passages"]]
    if draw.random() < 0.5:
        chunks = overlapping(" ".join(chunks), draw)
    return with_cut_questions(chunks, draw, topic["questions"])


def foreign_topic(draw: random.Random) -> Topic:
    topic = draw.choice(foreign_topics())
    return with_cut_questions(topic["passages"], draw, topic["questions"])


def overlapping(text: str, draw: random.Random) -> list[str]:
    """Return neighbours from one document, as splitters cut them."""
    size = draw.choice((400, 700, 1000))
    chunks = TextSplitter(size, overlap=size // 5).chunks(text)
    start = draw.randrange(max(1, len(chunks) - CHUNKS))
    return chunks[start : start + CHUNKS]


def code_topic(draw: random.Random) -> Topic:
    source = inspect.getsource(import_module(draw.choice(CODE_MODULES)))
    return with_cut_questions(overlapping(source, draw), draw)


def record_topic(draw: random.Random) -> Topic:
    """Make look-alikes by filling in one form several times."""

    def word() -> str:
        return "".join(draw.sample(_SYLLABLES, 2)).title()

    def filled(line: str) -> str:
        values = {
            "big": lambda: f"{draw.randint(100, 9999):,}",
            "small": lambda: str(draw.randint(2, 89)),
            "date": lambda: f"{draw.randint(1, 28)} {draw.choice(_MONTHS)}",
            "code": lambda: f"{word()[:2].upper()}-{draw.randint(100, 999)}",
            "name": lambda: f"{word()} {word()}",
        }
        return re.sub(r"{(\w+)}", lambda field: values[field[1]](), line)

    heading, lines = draw.choice(list(_FORMS.items()))
    separator, shuffles = draw.choice((" ", "\n")), draw.random() < 0.5
    chunks, questions = [], []
    for who in (word() for _ in range(CHUNKS)):
        order = draw.sample(list(lines), len(lines)) if shuffles else list(lines)
        chunks.append(separator.join([f"{heading.format(who=who)}.", *map(filled, order)]))
        questions.append(draw.choice(list(lines.values())).format(who=who))
    return Topic(chunks, questions)
