"""Looking an answer up in located passages, and again while the verifier doubts it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prefetch_rag.answer import Answer
from prefetch_rag.config import Decoding
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.engine import Engine, Source
from prefetch_rag.model.prompt import Message
from prefetch_rag.report import Report
from prefetch_rag.reuse.retrieved import Retrieved
from prefetch_rag.verifier import Verdict, verify


@dataclass(frozen=True)
class Attempt:
    method: str
    text: str
    passages: list[Passage]
    report: Report
    verdict: Verdict


def _shown(passage: Passage) -> str:
    return f"{passage.title}\n{passage.chunk.text}".strip()


def make_prompt(question: str, passages: list[Passage]) -> list[Message]:
    context = "\n\n".join(map(_shown, passages))
    task = f"Answer the question using only these passages.\n\n{context}\n\nQuestion: {question}"
    return [Message("user", task)]


def answer_from(
    engine: Engine, question: str, passages: list[Passage], decoding: Decoding
) -> Answer:
    retrieved = Retrieved()
    retrieved.record(question, [passage.chunk for passage in passages])
    return engine.answer(make_prompt(question, passages), decoding, Source(None, retrieved))


def look_up(
    engine: Engine,
    question: str,
    top: list[Passage],
    following: list[Passage],
    decoding: Decoding,
    show: Callable[[str], None],
) -> Iterator[Attempt]:
    """Yields each attempt as it ends, having shown its text as it was written."""

    def attempt(method: str, engine: Engine, passages: list[Passage]) -> Attempt:
        answer, text = answer_from(engine, question, passages, decoding), ""
        for piece in answer.stream():
            show(piece)
            text += piece
        # The budget may have cut the last name or figure in two.
        whole = re.sub(r"\S+$", "", text) if answer.report.finish_reason == "length" else text
        verdict = verify(whole, map(_shown, passages), question)
        return Attempt(method, text, passages, answer.report, verdict)

    yield (latest := attempt("the top chunks", engine, top))
    if not latest.verdict.supported and not latest.report.exact:
        show("Second answer, from an exact prefill:\n")
        yield (latest := attempt("an exact prefill", engine.without_reuse(), top))
    if not latest.verdict.supported and following:
        show("Another answer, from the next chunks:\n")
        yield attempt("the next chunks", engine, following)


def best_of(attempts: list[Attempt]) -> Attempt:
    """The supported one; or else the most exact reading of the top chunks."""
    if attempts[-1].verdict.supported:
        return attempts[-1]
    return [each for each in attempts if each.passages == attempts[0].passages][-1]
