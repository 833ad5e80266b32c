"""This benchmark scores, with no LLM, how well the untrained rule foresees helpful fetches."""

from itertools import accumulate
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.data import Question, Split, read_rows
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.ledger import Row
from benchmarks.prefetching.options import K, Subjects
from benchmarks.prefetching.workload import Workload
from prefetch_rag.chunk import Chunk
from prefetch_rag.config import DEFAULT_NEED_RATE
from prefetch_rag.prefetch.needs import TYPICAL_CURVE, needs_in
from prefetch_rag.prefetch.signs import SignReader, chunks_for
from prefetch_rag.training.prefetch.figures import auroc, stand_ins
from prefetch_rag.training.prefetch.labels import has_helped
from prefetch_rag.training.prefetch.traces import Pair, TraceRecord, query_at

RESAMPLES = 200
HEADINGS = ["Set", "Answers", "Helped at a name", "Helped at high entropy"]
HEADINGS += ["AUROC: entropy", "AUROC: the rule"]


def foresight(
    data: list[Path],
    answers: Annotated[Path, typer.Option(help="A file that `table` or `ceiling` wrote.")],
    split: Split = "test",
    subjects: Subjects = 1,
    k: K = TOP_K,
    need_rate: float = DEFAULT_NEED_RATE,
) -> None:
    """Try a fetch at each need of the answers that retrieved once, and see whether it helps."""
    rows = {each["key"]: each for each in read_rows(answers)}
    threshold = TYPICAL_CURVE.threshold(need_rate)
    measured = {
        workload.name: [
            _account(workload, question, row, threshold)
            for question in workload.questions
            if (row := rows.get(f"{workload.name} {question.id} {k}"))
        ]
        for workload in (Workload(each, split, subjects, k=k) for each in data)
    }
    print_table(HEADINGS, (_summary(name, own, threshold) for name, own in measured.items() if own))


def _account(workload: Workload, question: Question, row: Row, threshold: float) -> TraceRecord:
    reader = SignReader(question.text, (workload.documents[id].page_content for id in row["ids"]))
    account = TraceRecord(
        question=question.text,
        top_k=workload.k,
        has_gold=True,
        missing={id: "" for id in question.gold_ids if id not in row["ids"]},
        signs=[reader.read(each) for each in accumulate(row["pieces"][:-1], initial="")],
        **{name: row[name] for name in ("pieces", "entropies", "is_cut")},
    )
    for at in needs_in(account.entropies, threshold, account.named):
        found = workload.top(question, workload.k, query_at(account, reader, at))
        chunks, name = [Chunk.of(it.page_content, it.id) for it in found], account.signs[at].name
        new = {each.id: "" for each in chunks_for(name, chunks)}
        account.pairs.append(Pair(at=at, rankings=[], new=new, entropy_after=None))
    return account


def _summary(name: str, accounts: list[TraceRecord], threshold: float) -> list[object]:
    tried = [(pair.at in it.named, has_helped(it, pair)) for it in accounts for pair in it.pairs]
    outcomes = ([helped for kind, helped in tried if kind == is_name] for is_name in (True, False))
    counts = (f"{sum(each)} of {len(each)}" for each in outcomes)
    return [name, len(accounts), *counts, *(_auroc_text(accounts, threshold, it) for it in (0, 1))]


def _auroc_text(accounts: list[TraceRecord], threshold: float, column: int) -> str:
    """Return an AUROC and its interval, by resampling whole answers, whose tokens are alike."""

    def of(sample: list[TraceRecord]) -> float | None:
        labels, *scores = stand_ins(sample, threshold)
        return auroc(labels, scores[column])

    if (whole := of(accounts)) is None:
        return "-"
    draws = np.random.default_rng(0).integers(len(accounts), size=(RESAMPLES, len(accounts)))
    figures = [of([accounts[at] for at in each]) for each in draws]
    low, high = np.percentile([each for each in figures if each is not None], [2.5, 97.5])
    return f"{whole:.2f} ({low:.2f}-{high:.2f})"
