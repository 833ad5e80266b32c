"""Calibrating θ, once, for a model that has no trained parts."""

from collections.abc import Sequence
from typing import Any

from prefetch_rag.model.decoder import decode_greedily
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.prefetch.needs import NeedCurve
from prefetch_rag.samples.topics import sample_topics
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.scheduling.worker import Priority
from prefetch_rag.util.progress import progress

VERSION = 1
QUESTIONS = 12
ANSWER_TOKENS = 40


def calibrated_curve(runtime: Runtime, encoder: PromptEncoder, ends: frozenset[int]) -> NeedCurve:
    def measure() -> NeedCurve:
        answers = []
        with progress("Measuring this model's entropy (once)", QUESTIONS) as advance:
            for number, topic in enumerate(sample_topics()[:QUESTIONS]):
                ids = encoder.encode(_messages(topic, number)).ids
                # As an answer, because a decoder's steps cannot give way.
                answers.append(runtime.worker.run(_entropies(runtime, ids, ends), Priority.ANSWER))
                advance()
        return NeedCurve.of(answers)

    subject = f"{VERSION} {QUESTIONS} {runtime.fingerprint} {encoder.fingerprint}"
    return measured_once(NeedCurve, subject, measure)


def _messages(topic: dict[str, Any], number: int) -> Sequence[Message]:
    """Ask about one passage of the topic, which may or may not hold the answer."""
    passage = topic["passages"][number % len(topic["passages"])]
    return [Message("user", f"{passage}\n\nFrom the text above: {topic['questions'][0]}")]


def _entropies(runtime: Runtime, ids: list[int], ends: frozenset[int]) -> Steps[list[float]]:
    limit = min(ANSWER_TOKENS, runtime.window // 2)
    ids, entropies = ids[limit - runtime.window :], []
    with runtime.sequence(len(ids) + limit) as sequence:
        yield from decode_greedily(
            sequence, ids, ends, limit, lambda decoder: entropies.append(decoder.entropy)
        )
    return entropies
