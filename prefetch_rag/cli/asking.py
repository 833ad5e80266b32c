"""`prefetch-rag ask` retrieves passages, answers from them, and verifies the answer."""

import json
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from prefetch_rag.chunk import well_formed
from prefetch_rag.cli.llm_options import settings_for
from prefetch_rag.cli.lookup import Attempt, best_of, look_up
from prefetch_rag.cli.terminal import warn
from prefetch_rag.config import Decoding
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.locating import searching
from prefetch_rag.engine.facade import Engine
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.util.escapes import one_line, printable


def ask_index(
    folder: Path,
    chroma: str | None,
    question: str | None,
    top_k: int,
    prompt: str | None,
    llm_options: dict[str, Any],
    as_json: bool,
) -> bool:
    """Answer a question, or else each line of standard input. Say whether all got an answer."""
    if question is not None and not question.strip():
        raise PrefetchRagError("the question is empty")
    index = Index.open(folder, chroma)
    engine = Engine(settings := settings_for(index.manifest, folder, llm_options))
    answer = partial(_answer, engine, index, top_k, settings, prompt, as_json)
    is_whole = True
    if question is None:
        is_whole = _answer_each_line(answer)
    else:
        answer(question)
    if engine.upkeep.is_building():
        warn("Storing the chunks that were missed.")
        engine.upkeep.wait_for_builds()  # Otherwise the process would end before they are stored.
    return is_whole


def _answer_each_line(answer: Callable[[str], None]) -> bool:
    is_whole, is_typed = True, sys.stdin.isatty()
    if is_typed:
        warn("Ask a question. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        print("\n> " * is_typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return is_whole
        try:
            if question := line.removeprefix("\ufeff").strip():
                answer(question)
        except PrefetchRagError as error:
            warn(f"error: {describe(error)}")
            is_whole = False
        except KeyboardInterrupt:
            if not is_typed:
                raise
            warn("Stopped.")


def _answer(
    engine: Engine,
    index: Index,
    top_k: int,
    decoding: Decoding,
    prompt: str | None,
    as_json: bool,
    question: str,
) -> None:
    def show(text: str) -> None:
        if not as_json:
            print(printable(text), end="", flush=True)

    question = well_formed(question).strip()
    found, attempts = index.search(question, 2 * top_k), []
    top, following, search = found[:top_k], found[top_k:], searching(index, top_k)
    for attempt in look_up(engine, question, top, following, decoding, show, search, prompt):
        attempts.append(attempt)
        sources = "".join(map(_citation, attempt.passages))
        show(f"\n\nSources:\n{sources}{_verdict_line(attempt)}\n")
        if not as_json:
            _summarise(attempt)
        show("" if attempt.verdict.supported else "\n")
    best = best_of(attempts, question)
    if not best.verdict.supported:
        show("The sources support no answer to this question.\n")
    if as_json:
        print(json.dumps(_as_json(best, attempts)), flush=True)


def _citation(passage: Passage) -> str:
    about = textwrap.shorten(passage.title or passage.chunk.text, 60, placeholder="...")
    return f"  {one_line(passage.chunk.id)}: {about}\n"


def _verdict_line(attempt: Attempt) -> str:
    if attempt.verdict.supported:
        return "Supported: its figures and names are in the sources."
    if words := attempt.verdict.misplaced:
        return f"Unsupported: the sources speak of something else with {', '.join(words)}."
    return f"Unsupported: the sources do not hold {', '.join(attempt.verdict.unsupported)}."


def _as_json(best: Attempt, attempts: list[Attempt]) -> dict[str, object]:
    return {
        "answer": best.text,
        "sources": [{"id": each.chunk.id, "text": each.chunk.text} for each in best.passages],
        "report": best.report.model_dump(),
        "verdict": best.verdict.model_dump(),
        "attempts": [
            {
                "method": each.method,
                "answer": each.text,
                "verdict": each.verdict.model_dump(),
                "report": each.report.model_dump(),
            }
            for each in attempts
        ],
    }


def _summarise(attempt: Attempt) -> None:
    report = attempt.report
    for chunk in report.chunks:
        if not chunk.hit:
            warn(f"miss: {one_line(chunk.id)}: {chunk.reason}")
    for note in report.notes:
        warn(f"note: {note}")
    warn(
        f"First token {report.ttft_s:.2f} s, whole answer {report.total_s:.2f} s; "
        f"{report.reused_tokens} of {report.prompt_tokens} prompt tokens reused."
    )
