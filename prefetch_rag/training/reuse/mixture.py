"""This module chooses the text that each example is made of. Every eighth topic is held out."""

import random
from collections.abc import Callable, Sequence

from prefetch_rag.training.reuse.prompts import Context, make_context
from prefetch_rag.training.reuse.topics import (
    Topic,
    code_topic,
    foreign_topic,
    record_topic,
    sample_topic,
)

Source = Callable[[random.Random], Topic]

# Each topic's chunks are read alone once, for this many contexts.
CONTEXTS_A_TOPIC = 2
HELD_OUT_EVERY = 8


def is_held_out(number: int) -> bool:
    return number // CONTEXTS_A_TOPIC % HELD_OUT_EVERY == 1


def context_of(number: int, corpus: Source | None) -> Context:
    """Return the context that has this number.

    The package's own text is always in the mix, so that a narrow corpus unlearns nothing.
    """
    text = corpus or sample_topic
    mix: Sequence[Source] = (
        *(text, text, record_topic, text, sample_topic, text, text),
        *(code_topic, text, record_topic, text, text, sample_topic, text, foreign_topic),
    )
    topic = number // CONTEXTS_A_TOPIC
    drawn = mix[topic % len(mix)](random.Random(f"topic {topic}"))
    return make_context(drawn, random.Random(f"context {number}"))
