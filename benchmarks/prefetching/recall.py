"""This benchmark counts how often looking ahead brings every gold passage. No LLM runs."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import typer

from benchmarks.data import Question, Split, read_questions, several_subjects
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.options import K, Subjects
from benchmarks.prefetching.rewrites import REWRITES, Rewrite
from benchmarks.scoring import difference_text
from benchmarks.vectors import BatchSearch
from prefetch_rag import PrefetchConfig
from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.ahead import LookAhead

HEADINGS = ["Set", "Questions", "Once", "Control", "Ours", "With k", "Ours less the control"]
HEADINGS += ["With k less once", "Any fetch", "Fetches", "Added", "CPU, ms"]


class Outcome(NamedTuple):
    """This is one question's result. The first four say whether that arm has every gold passage."""

    once: bool
    control: bool
    ours: bool
    with_k: bool
    has_fetched: bool
    fetches: int
    added: int
    cpu_ms: float
    """Choosing the queries and ranking took this long. The searches are not counted."""


def recall(
    data: list[Path],
    split: Split = "test",
    questions: Annotated[int | None, typer.Option(help="At most this many of each set.")] = None,
    subjects: Subjects = 1,
    k: K = TOP_K,
    chunks: Annotated[Rewrite, typer.Option(help="Rewrite what is retrieved.")] = "as it is",
    lower: Annotated[bool, typer.Option(help="Ask in lower case.")] = False,
) -> None:
    """Compare looking ahead with a control that retrieves as many chunks at once."""
    measured = {}
    for folder in data:
        search, asked = BatchSearch(folder), read_questions(folder, split)
        asked = (several_subjects(asked, subjects) if subjects > 1 else asked)[:questions]
        asked = [replace(it, text=it.text.lower()) for it in asked] if lower else asked
        search([each.text for each in asked], k)
        measured[folder.name] = [_measure(search, each, k, chunks) for each in asked]
    if len(data) > 1:
        measured["all"] = [each for own in measured.values() for each in own]
    print_table(HEADINGS, (_row(*each) for each in measured.items()))


def _row(name: str, outcomes: list[Outcome]) -> list[object]:
    once, control, ours, with_k, has_fetched, *counts = zip(*outcomes, strict=True)
    shares = (f"{fmean(each):.0%}" for each in (once, control, ours, with_k))
    means = (f"{fmean(each):.2f}" for each in counts)
    gains = difference_text(ours, control), difference_text(with_k, once)
    return [name, len(outcomes), *shares, *gains, f"{fmean(has_fetched):.0%}", *means]


def _measure(search: BatchSearch, question: Question, k: int, rewrite: Rewrite) -> Outcome:
    def find(query: str, count: int = k) -> list[Chunk]:
        return [Chunk(it.id, REWRITES[rewrite](it.text)) for it in search([query], count)[0]]

    def has_all(chunks: list[Chunk]) -> bool:
        return set(question.gold_ids) <= {each.id for each in chunks}

    ahead, first = LookAhead(PrefetchConfig(timeout_s=600)), find(question.text)
    began = time.thread_time()
    ours = ahead.run(question.text, first, find)
    cpu_ms = 1000 * (time.thread_time() - began)
    with_k = ahead.run(question.text, first, find, k).chunks if ours.chunks != first else first
    return Outcome(
        has_all(first),
        has_all(find(question.text, len(ours.chunks))),
        has_all(ours.chunks),
        has_all(with_k),
        bool(ours.fetches),
        len(ours.fetches),
        len(ours.chunks) - len(first),
        cpu_ms,
    )
