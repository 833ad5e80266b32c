"""This benchmark measures what a model gains from gold passages, which bounds any fetch's gain."""

from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.data import Question, Split
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K, join
from benchmarks.prefetching.ledger import Ledger, Row
from benchmarks.prefetching.options import K, Out, Questions, Subjects
from benchmarks.prefetching.plain import PlainAnswers
from benchmarks.prefetching.workload import Workload, score, template_for
from benchmarks.scoring import difference_text
from prefetch_rag.cli import DEFAULT_MODEL


def ceiling(
    data: list[Path],
    out: Out,
    model: str = DEFAULT_MODEL,
    dtype: str | None = None,
    questions: Questions = 50,
    split: Split = "tune",
    subjects: Subjects = 1,
    k: K = TOP_K,
    max_new_tokens: int = 128,
) -> None:
    """Answer from the first retrieval, and from the gold passages alone."""
    ledger = Ledger(out, command="ceiling", model=model, dtype=dtype, tokens=max_new_tokens)
    plain = PlainAnswers(model, dtype, max_new_tokens)

    def row(workload: Workload, question: Question, is_gold: bool) -> Row:
        chunks = workload.gold(question) if is_gold else workload.top(question, k)
        prompt = template_for(subjects).format(context=join(chunks), question=question.text)
        [answer] = plain.to([prompt])
        return answer | {"score": score(question, answer["text"]), "ids": [it.id for it in chunks]}

    def scored(workload: Workload, question: Question, is_gold: bool) -> float:
        key = f"{workload.name} {question.id} {'gold' if is_gold else k}"
        return float(ledger.get(key, partial(row, workload, question, is_gold))["score"])

    rows = []
    for workload in (Workload(each, split, subjects, questions) for each in data):
        scores = [[scored(workload, it, arm) for arm in (False, True)] for it in workload.questions]
        once, gold = zip(*scores, strict=True)
        means = (f"{fmean(each):.2f}" for each in (once, gold))
        rows.append([workload.name, len(once), *means, difference_text(gold, once)])
    print_table(["Workload", "Questions", "Retrieving once", "Gold passages", "Ceiling"], rows)
