"""This benchmark counts the right answers that looking ahead wins and loses."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from langchain_core.documents import Document

from benchmarks.data import Question, Split
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K, WORK, join
from benchmarks.prefetching.ledger import Ledger, Row
from benchmarks.prefetching.options import Out, Questions
from benchmarks.prefetching.workload import Workload, score
from benchmarks.task import TEMPLATE
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.reporting.scoring import Tally

SHORT_TEMPLATE, MAX_NEW_TOKENS = f"{TEMPLATE}\n\nAnswer in a few words.", 24
HEADINGS = ["Set", "Questions", "With added chunks", "Right: once, control, ours"]
HEADINGS += ["Lost, won", "Ours less the control"]


def answers(
    data: list[Path],
    out: Out,
    model: str = DEFAULT_MODEL,
    dtype: str | None = None,
    questions: Questions = 100,
    split: Split = "test",
) -> None:
    """Compare looking ahead with retrieving as many chunks at once, by exact prefills.

    Where nothing is added, all arms have the same prompt, so that question is a tie and is not run.
    """
    ledger = Ledger(out, command="answers", model=model, dtype=dtype)
    settings: dict[str, Any] = {"reuse": "exact", "store": WORK / "kv", "dtype": dtype}
    llm = cache(lambda: PredictivePrefetchLLM(model=model, **settings))

    def row(question: Question, chunks: list[Document]) -> Row:
        prompt = SHORT_TEMPLATE.format(context=join(chunks), question=question.text)
        text = llm().invoke(prompt, max_new_tokens=MAX_NEW_TOKENS).text
        return {"text": text, "score": score(question, text)}

    def is_right(question: Question, chunks: list[Document]) -> bool:
        key = " ".join([question.id, *(str(each.id) for each in chunks)])
        return bool(ledger.get(key, partial(row, question, chunks))["score"])

    def verdicts(workload: Workload, question: Question) -> list[bool]:
        ours = workload.ahead(question)
        arms = ours[:TOP_K], workload.top(question, len(ours)), ours
        return [is_right(question, each) for each in arms] if len(ours) > TOP_K else []

    measured = {
        workload.name: [verdicts(workload, each) for each in workload.questions]
        for workload in (Workload(each, split, 1, questions) for each in data)
    }
    measured["all"] = [each for own in measured.values() for each in own]
    print_table(HEADINGS, (_summary(*each) for each in measured.items()))


def _summary(name: str, verdicts: list[list[bool]]) -> list[object]:
    tally = Tally.of([(each[1], each[2]) if each else (False, False) for each in verdicts])
    low, high = tally.interval()
    run = [each for each in verdicts if each]
    return [
        name,
        len(verdicts),
        len(run),
        ", ".join(str(sum(arm)) for arm in zip(*run, strict=True)),
        f"{tally.lost}, {tally.won}",
        f"{(tally.won - tally.lost) / len(verdicts):+.2f} ({low:+.2f} to {high:+.2f})",
    ]
