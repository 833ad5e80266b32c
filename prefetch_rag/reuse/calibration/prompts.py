"""A model is calibrated on a few prompts that are made of the package's own text.

What stored KV gets wrong depends more on what stands before a chunk than on the chunk's length. So
the passages are cut short, and each prompt holds many, of which half are new.
"""

import random
from typing import NamedTuple

from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.preamble import FIXED_DAY
from prefetch_rag.samples.topics import foreign_topics, sample_topics

# A topic's passages are cut to so many tokens.
PASSAGE_TOKENS = (110, 50, 80)
# Each template is a system message and a user message.
TEMPLATES = (
    ("", "Use these notes to answer.\n\n{context}\n\nQuestion: {question}"),
    (
        "",
        "You answer questions briefly, from sources.\n"
        "Question: {question}\nSources: {context}\nAnswer:",
    ),
    (
        "You are a careful research assistant who is trusted for accuracy.\nRely on the supplied "
        "material alone, and keep to these rules:\n1. Do not mention the material.\n2. Be direct.",
        "The material follows.\n----------\n{context}\n----------\nQuery: {question}\nAnswer: ",
    ),
    ("Answer from the documents below.\n\nDocuments:\n{context}", "{question}"),
    ("", "Context:\n{context}\n\nFrom the context above, answer this: {question}"),
    ("Help the user with the search results.", "{question}\n\nSearch results:\n\n{context}"),
)


class SamplePrompt(NamedTuple):
    prompt: Prompt
    passages: list[str]
    """These are the passages that the prompt holds, in their order."""
    question: str
    question_first: bool


def sample_passages(encoder: PromptEncoder, number: int, room: int) -> list[str]:
    """Return the passages of prompt `number`: those of the topic before, and of its own.

    None is longer than `room` tokens. Passages in other languages stand before the first topic.
    """
    foreign = [topic["passages"][0] for topic in reversed(foreign_topics())]
    topics = [foreign, *(topic["passages"] for topic in sample_topics())]
    passages = []
    for texts in topics[number : number + 2]:
        for text, tokens in zip(map(str.strip, texts), PASSAGE_TOKENS, strict=False):
            ends = encoder.encode_text(text)[1][: min(tokens, room)]
            passages.append(text[: ends[-1]].strip())
    return passages


def sample_prompt(
    encoder: PromptEncoder, number: int, passages: list[str], room: int
) -> SamplePrompt | None:
    """Return a prompt with as many of the passages as fit in `room` tokens, if two or more do."""
    template, question = TEMPLATES[number % len(TEMPLATES)], sample_topics()[number]["questions"][0]
    is_first = "".join(template).index("{question}") < "".join(template).index("{context}")
    passages = random.Random(number).sample(passages, len(passages))
    for count in range(len(passages), 1, -1):
        context = "\n\n".join(passages[:count])
        texts = [text.format(context=context, question=question) for text in template]
        if len(encoder.encode_text("".join(texts))[0]) < room:
            messages = [it for it in map(Message, ("system", "user"), texts) if it.content]
            prompt = encoder.encode(messages, FIXED_DAY)
            return SamplePrompt(prompt, passages[:count], question, is_first)
    return None
