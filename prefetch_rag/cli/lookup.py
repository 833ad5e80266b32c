"""An answer is looked up in passages, and looked up again while the verifier rejects it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prefetch_rag.config import Decoding
from prefetch_rag.corpus.chunking import Passage, as_task
from prefetch_rag.corpus.locating import Located, locate
from prefetch_rag.corpus.placement import Placement
from prefetch_rag.corpus.verifier import Verdict, verify
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.facade import Engine
from prefetch_rag.model.text.chat import Message
from prefetch_rag.prefetch.fetch import Search
from prefetch_rag.reporting.comparison import Timed
from prefetch_rag.reporting.report import Report


@dataclass(frozen=True)
class Attempt:
    method: str
    text: str
    passages: list[Passage]
    report: Report
    verdict: Verdict


def make_prompt(question: str, passages: list[Passage], prompt: str | None = None) -> list[Message]:
    return [Message("user", as_task(question, passages, prompt))]


def answer_from(
    engine: Engine, question: str, located: Located, decoding: Decoding, prompt: str | None = None
) -> Answer:
    return engine.answer(make_prompt(question, located.passages, prompt), decoding, located.source)


def timed_answer(
    engine: Engine, question: str, passages: list[Passage], decoding: Decoding
) -> Timed:
    answer = answer_from(engine, question, locate(question, passages), decoding)
    return Timed("".join(answer.stream()), answer.report.ttft_s, answer.report.total_s)


def look_up(
    engine: Engine,
    question: str,
    top: list[Passage],
    following: list[Passage],
    decoding: Decoding,
    show: Callable[[str], None],
    search: Search | None = None,
    prompt: str | None = None,
) -> Iterator[Attempt]:
    """Yield each attempt as it ends, having shown its text as it was written."""

    def attempt(
        method: str, engine: Engine, passages: list[Passage], search: Search | None = None
    ) -> Attempt:
        located = locate(question, passages, search, engine.prefetch)
        answer, text = answer_from(engine, question, located, decoding, prompt), ""
        for piece in answer.stream():
            show(piece)
            text += piece
        passages = located.passages + answer.report.joined
        sources, last_word = [each.titled_text for each in passages], (text.split() or [""])[-1]
        # The budget may have cut the last name or figure in two.
        is_cut = answer.report.finish_reason == "length" and last_word in "\n".join(sources)
        verdict = verify(text.removesuffix(last_word) if is_cut else text, sources, question)
        return Attempt(method, text, passages, answer.report, verdict)

    latest = first = attempt("the top chunks", engine, top, search)
    yield first
    # A small model is often right once the others no longer distract it.
    if not first.verdict.supported and len(top) > 1 and first.passages == top:
        closest = Placement(question, [each.titled_text for each in top]).closest_source()
        show("Second answer, from the closest chunk alone:\n")
        yield (latest := attempt("the closest chunk", engine, [top[closest]]))
    # Text that stored KV has garbled is in no source, so only such answers get the slower attempts.
    if _is_invented(latest.verdict) and not first.report.exact:
        show("Another answer, from an exact prefill:\n")
        yield (latest := attempt("an exact prefill", engine.reusing("off"), first.passages))
    if _is_invented(latest.verdict) and following:
        show("Another answer, from the next chunks:\n")
        yield attempt("the next chunks", engine, following)


def _is_invented(verdict: Verdict) -> bool:
    return not (verdict.supported or verdict.misplaced)


def best_of(attempts: list[Attempt], question: str) -> Attempt:
    """Return the last attempt if it is supported, or else the first.

    An attempt from other chunks must also say something, because "I do not know" holds no figure or
    name, and so is always supported.
    """
    first, last = attempts[0], attempts[-1]
    says_something = not verify(last.text, [], question).supported
    is_same_ground = all(each in first.passages for each in last.passages)
    return last if last.verdict.supported and (is_same_ground or says_something) else first
