"""Whether looking ahead brings the gold passages. No model runs."""

from pathlib import Path
from statistics import fmean

from sklearn.metrics import roc_auc_score

from benchmarks.data import Question, Split, read_questions, several_subjects
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.lookahead_fit import outcomes
from benchmarks.scoring import difference_text
from benchmarks.vectors import BatchSearch
from prefetch_rag import PrefetchConfig
from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.ahead import LookAhead
from prefetch_rag.prefetch.gap_model import GapModel, log_odds

HEADINGS = ["Set", "Questions", "All gold: once, control, ours, ours with k", "Less the control"]
HEADINGS += ["Fetches", "Added", "AUROC"]


def recall(data: list[Path], split: Split = "test", subjects: int = 1) -> None:
    """The control retrieves once, as many chunks as looking ahead ends with."""
    print_table(HEADINGS, (_row(folder, split, subjects) for folder in data))


def _row(folder: Path, split: Split, subjects: int) -> list[object]:
    search, asked = BatchSearch(folder), read_questions(folder, split)
    asked = several_subjects(asked, subjects) if subjects > 1 else asked
    weights, seen = GapModel.shipped().need, outcomes(search, asked)
    scores = [log_odds(weights[it.gap.kind], it.gap.features) for it in seen]
    labels = [it.helped for it in seen]
    once, control, ours, capped, *counts = zip(*(_measure(search, it) for it in asked), strict=True)
    return [
        folder.name,
        len(asked),
        ", ".join(f"{fmean(each):.2f}" for each in (once, control, ours, capped)),
        difference_text(ours, control),
        *(f"{fmean(each):.2f}" for each in counts),
        f"{roc_auc_score(labels, scores):.2f}" if any(labels) else "-",
    ]


def _measure(search: BatchSearch, question: Question) -> list[float]:
    def find(query: str, k: int = TOP_K) -> list[Chunk]:
        return search([query], k)[0]

    ahead, first = LookAhead(PrefetchConfig(timeout_s=600)), find(question.text)
    ours, capped = (ahead.run(question.text, first, find, k) for k in (None, TOP_K))
    arms = first, find(question.text, len(ours.chunks)), ours.chunks, capped.chunks
    has_all = [set(question.gold_ids) <= {it.id for it in each} for each in arms]
    return [*map(float, has_all), len(ours.fetches), len(ours.chunks) - len(first)]
