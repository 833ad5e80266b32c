"""This module turns a topic into RAG prompts with varied templates, orders and labels."""

import random
from typing import NamedTuple

from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.calibration.prompts import TEMPLATES
from prefetch_rag.training.reuse.topics import Topic

QUESTIONS_A_CONTEXT = 3
_TEMPLATES = (
    *TEMPLATES,
    ("", "Answer from this text only:\n\n{context}\n\nQuestion: {question}"),
    ("Use the retrieved context when you reply.\n\n{context}", "{question}"),
    ("", "Below is some context.\n-----\n{context}\n-----\nGiven it, answer.\nQ: {question}\nA:"),
)
_LABELS = (
    *["{text}"] * 4,
    "[{number}] {text}",
    "Source: {{'file': 'notes/{page}.md'}}\nContent: {text}",
    "page_label: {page}\nfile_name: report.pdf\n\n{text}",
    "Document {number}:\n{text}",
)
_SEPARATORS = ("\n\n", "\n\n", "\n\n", "\n", "\n\n---\n\n")


class Context(NamedTuple):
    """These chats differ only in their last question."""

    chunks: list[str]
    questions: list[str]
    chats: list[list[Message]]
    question_first: bool


def make_context(topic: Topic, draw: random.Random) -> Context:
    count = draw.randint(min(3, len(topic.chunks)), len(topic.chunks))
    chunks = topic.chunks[:count]
    chunks = draw.sample(chunks, count) if draw.random() < 0.6 else chunks
    label = draw.choice(_LABELS)
    context = draw.choice(_SEPARATORS).join(
        label.format(text=text, number=number, page=draw.randint(1, 99))
        for number, text in enumerate(chunks, start=1)
    )
    system, user = draw.choice(_TEMPLATES)
    question_first = (system + user).index("{question}") < (system + user).index("{context}")
    opening = [Message("system", system.format(context=context))] if system else []
    if draw.random() < 0.15:
        earlier = draw.choice(topic.chunks)
        asked = Message("user", draw.choice(topic.questions))
        opening += [asked, Message("assistant", earlier[: earlier.find(".", 60) + 1 or 150])]
    # Where a topic has real questions, they come first.
    first, *others = topic.questions
    questions = [first, *draw.sample(others, min(len(others), QUESTIONS_A_CONTEXT - 1))]
    questions = questions[:1] if question_first else questions
    chats = [
        [*opening, Message("user", user.format(context=context, question=question))]
        for question in questions
    ]
    return Context(chunks, questions, chats, question_first)
