"""What prefetching does to the answers at the default settings, and what it costs."""

import random
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda

from benchmarks.arms import Ours
from benchmarks.data import Question, Split, read_corpus, read_questions, several_subjects
from benchmarks.output import print_setup, print_table
from benchmarks.pipeline import TOP_K
from benchmarks.scoring import difference_text, ratio_text
from benchmarks.task import Result
from benchmarks.vectors import open_chroma
from prefetch_rag import Report
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.reporting.scoring import contains_gold

_SETTINGS: dict[str, dict[str, Any]] = {
    "once": {"prefetch": {"mode": "off"}},
    "ours": {},
    "sync": {"prefetch": {"mode": "sync", "look_ahead": False}},
}
Results = dict[str, Result]


class Arms:
    """Each gets its first chunks at once. Only the further fetches are delayed."""

    def __init__(self, model: str, delay_ms: int, **settings: Any) -> None:
        self._first: list[Document] | None = None
        self._delay_s = delay_ms / 1000
        self._arms = {
            name: Ours(model, RunnableLambda(self._search), build_misses=False, **settings | own)
            for name, own in _SETTINGS.items()
        }
        self.engine = self._arms["ours"].engine

    def _search(self, query: str) -> list[Document]:
        first, self._first = self._first, None
        if first is None:
            time.sleep(self._delay_s)
        return self.chroma.similarity_search(query, TOP_K) if first is None else first

    def questions(self, folder: Path, split: Split, subjects: int) -> Iterator[Question]:
        self.chroma, self.corpus = open_chroma(folder), {it.id: it for it in read_corpus(folder)}
        asked = read_questions(folder, split)
        if subjects > 1:  # each round groups them anew
            shuffles = (random.Random(seed).sample(asked, len(asked)) for seed in count())
            return (it for each in shuffles for it in several_subjects(each, subjects))
        return iter(asked)

    def answer(self, arm: str, question: Question, first: list[Document]) -> Result:
        """If an added chunk had no stored KV yet, it is stored and the answer repeated."""
        own, joined = self._arms[arm], list[Document]()
        for _ in range(2):
            self._arms["once"].llm.prebuild(first + joined)
            self._first = first
            result = own.answer(question.text)
            if all(each.hit for each in _report(result).chunks):
                break
            joined = [self.corpus[each.id] for each in _report(result).chunks]
        return result


def _report(result: Result) -> Report:
    assert result.report
    return result.report


def answers(
    data: list[Path],
    model: str = DEFAULT_MODEL,
    questions: Annotated[int, typer.Option(help="From each folder.")] = 50,
    split: Split = "test",
    subjects: Annotated[int, typer.Option(help="Ask this many questions in one.")] = 1,
    also: Annotated[list[str] | None, typer.Option(help="gold, control or sync.")] = None,
    delay: Annotated[int, typer.Option(help="Of each fetch, in milliseconds.")] = 0,
    max_new_tokens: int = 64,
) -> None:
    """The defaults against retrieving once. The control retrieves as many as we end with."""
    arms, everything = Arms(model, delay, max_new_tokens=max_new_tokens), []
    print_setup(arms.engine)
    for folder in data:
        asked = islice(arms.questions(folder, split, subjects), questions)
        everything += (own := [(it, _measure(arms, it, also or [])) for it in asked])
        _print(folder.name, own)
    if len(data) > 1:
        _print("all", everything)


def _measure(arms: Arms, question: Question, also: list[str]) -> Results:
    first = arms.chroma.similarity_search(question.text, TOP_K)
    names = ["once", "ours", *["sync"] * ("sync" in also)]
    random.Random(question.text).shuffle(names)
    results = {name: arms.answer(name, question, first) for name in names}
    if "control" in also:
        more = len(_report(results["ours"]).chunks) - len(first)
        found = arms.chroma.similarity_search(question.text, TOP_K + more)
        results["control"] = arms.answer("once", question, found) if more else results["once"]
    if "gold" in also:
        results["gold"] = arms.answer(
            "once", question, [arms.corpus[it] for it in question.gold_ids]
        )
    return results


def _print(name: str, measured: list[tuple[Question, Results]]) -> None:
    def scores(arm: str) -> list[float]:
        return [
            fmean(contains_gold(results[arm].text, part) for part in it.parts or [it.answers])
            for it, results in measured
        ]

    def row(arm: str) -> list[object]:
        own, once = ([results[each] for _, results in measured] for each in (arm, "once"))
        per_token = [
            [it.total_s / fmean(at.tokens for at in each) for it in each] for each in (own, once)
        ]
        return [
            arm,
            f"{fmean(scores(arm)):.3f}",
            difference_text(scores("ours"), scores(arm)),
            ratio_text([it.total_s for it in own], [it.total_s for it in once]),
            ratio_text(*per_token),
            f"{fmean(len(_report(it).retrievals) for it in own):.2f}",
            f"{fmean(len(_report(it).chunks) for it in own):.2f}",
        ]

    print(f"\n{name}, {len(measured)} questions")
    headings = ["Arm", "Right", "Ours less it", "Time", "Time a token", "Fetches", "Chunks"]
    print_table(headings, map(row, sorted(measured[0][1])))
