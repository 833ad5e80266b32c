"""Fitting the shipped look-ahead weights, on the `train` split of question sets."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from sklearn.linear_model import LogisticRegression

from benchmarks.data import Question, Split, read_questions, several_subjects
from benchmarks.pipeline import TOP_K
from benchmarks.vectors import BatchSearch
from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.gap_model import BIAS, GapModel, log_odds
from prefetch_rag.prefetch.gaps import Evidence, Features, Gap, Kind, Passage

# Fetches that are less likely than this are never made, so their chunks teach nothing.
MIN_LOG_ODDS = -4


class Outcome(NamedTuple):
    evidence: Evidence
    gap: Gap
    found: list[Chunk]
    missing: set[str]
    """The gold passages that the first retrieval lacked."""

    @property
    def helped(self) -> bool:
        return any(each.id in self.missing for each in self.found)


def outcomes(search: BatchSearch, questions: list[Question]) -> list[Outcome]:
    gaps = []
    for question, chunks in zip(
        questions, search([it.text for it in questions], TOP_K), strict=True
    ):
        evidence = Evidence(question.text, [each.text for each in chunks])
        missing = set(question.gold_ids).difference(each.id for each in chunks)
        gaps += [(evidence, gap, missing) for gap in evidence.gaps()]
    search([gap.query for _, gap, missing in gaps if missing], TOP_K)
    return [
        Outcome(evidence, gap, search([gap.query], TOP_K)[0] if missing else [], missing)
        for evidence, gap, missing in gaps
    ]


def fit(data: list[Path], out: Annotated[Path, typer.Option()], split: Split = "train") -> None:
    """Write the look-ahead weights."""
    seen: list[tuple[BatchSearch, Outcome]] = []
    for folder in data:
        search, asked = BatchSearch(folder), read_questions(folder, split)
        single = [each for each in asked if len(each.gold_ids) == 1]
        asked += several_subjects(single, 2) + several_subjects(single, 3)
        # People often type without capitals, and one set must not be known by that.
        asked += [replace(it, text=it.text.lower()) for it in asked[::3] if not it.text.islower()]
        seen += [(search, each) for each in outcomes(search, asked)]
    need = _regressions([(it.gap.kind, it.gap.features, it.helped) for _, it in seen])
    joins = []
    for search, (evidence, gap, _, missing) in seen:
        if (odds := log_odds(need[gap.kind], gap.features)) > MIN_LOG_ODDS:
            for rank, chunk in enumerate(search([gap.query], TOP_K)[0]):
                if (passage := Passage.of(chunk.text)) not in evidence.passages:
                    features = evidence.worth(gap, odds, passage, rank)
                    joins.append((gap.kind, features, chunk.id in missing))
    out.write_text(GapModel(need=need, worth=_regressions(joins)).model_dump_json(indent=1) + "\n")


def _regressions(rows: list[tuple[Kind, Features, bool]]) -> dict[Kind, Features]:
    by_kind: dict[Kind, list[tuple[Features, bool]]] = defaultdict(list)
    for kind, features, label in rows:
        by_kind[kind].append((features, label))
    weights = {}
    for kind, own in by_kind.items():
        inputs, labels = [list(it.values()) for it, _ in own], [label for _, label in own]
        fitted = LogisticRegression(C=3, max_iter=1000).fit(inputs, labels)
        pairs = zip([*own[0][0], BIAS], [*fitted.coef_[0], fitted.intercept_[0]], strict=True)
        weights[kind] = {name: round(float(value), 2) for name, value in pairs}
    return weights
