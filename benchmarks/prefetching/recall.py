"""Whether looking ahead brings the gold passages. No model runs."""

import contextvars
from pathlib import Path
from statistics import fmean

from sklearn.metrics import roc_auc_score

from benchmarks.data import Question, Split, read_questions, several_subjects
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.lookahead_fit import outcomes
from benchmarks.scoring import difference_text
from benchmarks.vectors import BatchSearch
from prefetch_rag import PrefetchConfig, Report
from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.fetch import Searcher
from prefetch_rag.prefetch.first_fetch import FirstFetch
from prefetch_rag.prefetch.gaps import Evidence
from prefetch_rag.prefetch.lookahead import Lookahead, log_odds
from prefetch_rag.scheduling.events import Wait

HEADINGS = ["Set", "Questions", "All gold: once, control, ours", "Less the control"]
HEADINGS += ["Fetches", "Joined", "AUROC"]


def recall(data: list[Path], split: Split = "test", subjects: int = 1) -> None:
    """The control retrieves once, as many chunks as looking ahead ends with."""
    print_table(HEADINGS, (_row(folder, split, subjects) for folder in data))


def _row(folder: Path, split: Split, subjects: int) -> list[object]:
    search, asked = BatchSearch(folder), read_questions(folder, split)
    asked = several_subjects(asked, subjects) if subjects > 1 else asked
    weights, seen = Lookahead.shipped().need, outcomes(search, asked)
    scores = [log_odds(weights[it.gap.kind], it.gap.features) for it in seen]
    labels = [it.helped for it in seen]
    once, control, ours, *counts = zip(*(_measure(search, it) for it in asked), strict=True)
    return [
        folder.name,
        len(asked),
        ", ".join(f"{fmean(each):.2f}" for each in (once, control, ours)),
        difference_text(ours, control),
        *(f"{fmean(each):.2f}" for each in counts),
        f"{roc_auc_score(labels, scores):.2f}" if any(labels) else "-",
    ]


def _measure(search: BatchSearch, question: Question) -> list[float]:
    (first,), report = search([question.text], TOP_K), Report()
    joined = _look_ahead(search, Evidence(question.text, [it.text for it in first]), report)
    (control,) = search([question.text], TOP_K + len(joined))
    gold = set(question.gold_ids)
    has_all = [gold <= {it.id for it in each} for each in (first, control, first + joined)]
    return [*map(float, has_all), len(report.retrievals), len(joined)]


def _look_ahead(search: BatchSearch, evidence: Evidence, report: Report) -> list[Chunk]:
    searcher = Searcher(lambda query: search([query], TOP_K)[0], contextvars.Context())
    fetch = FirstFetch(searcher, evidence, PrefetchConfig().max_retrievals, 600, report)
    list(fetch.fire())
    steps = fetch.collect()
    while True:
        try:
            if isinstance(event := next(steps), Wait):
                event.future.result()
        except StopIteration as end:
            return end.value.chunks if end.value else []
