"""Quality against time to first token, over the repair share, beside other remedies.

python -m benchmarks.curves FOLDER --plot FILE
"""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.cases import TEMPLATES, Case, Reference, answer, make_cases, make_engine, reference
from benchmarks.data import Split
from benchmarks.divergence import measure
from benchmarks.output import print_setup, print_table, run
from benchmarks.rivals import (
    deviation_repair,
    early_repair,
    first_tokens_repair,
    uncorrected_engine,
)
from benchmarks.scoring import contains_gold
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.config import Settings
from prefetch_rag.engine import Engine

SHARES = (0, 0.05, 0.15, 0.3)


class Point(NamedTuple):
    method: str
    share: float | None
    kl: float
    first_token_ms: float
    repaired: float


def main(
    data: Path,
    plot: Path = Path("repair.png"),
    model: str = DEFAULT_MODEL,
    questions: int = 24,
    split: Split = "test",
) -> None:
    cases = make_cases(data, split, questions)
    corrected, plain = make_engine(model, cases), uncorrected_engine(model, cases)
    references = [reference(corrected, case) for case in cases]
    warm_up = make_cases(data, "tune" if split == "test" else "test", len(TEMPLATES))

    points = []
    for method, engine, choosing, shares in (
        ("Ours", corrected, nullcontext, SHARES),
        ("No repair on doubt", corrected, early_repair, SHARES[1:]),
        ("Nor drift correction", plain, early_repair, SHARES),
        ("First tokens", plain, first_tokens_repair, SHARES[2:]),
        ("Deviation", plain, deviation_repair, SHARES[2:]),
    ):
        with choosing(engine):
            for share in shares:
                engine.reader.repair_share = share
                points.append(Point(method, share, *_measure(engine, warm_up, cases, references)))
    top_only = [replace(case, chunks=case.chunks[:1]) for case in cases]
    empty = make_engine(model, [], store="kv-empty")
    alone = _measure(empty, warm_up, top_only, references)
    points.append(Point("Top chunk alone, full prefill", None, *alone))

    print_setup(corrected)
    rows = (
        [p.method, p.share, f"{p.kl:.3f}", round(p.first_token_ms), f"{p.repaired:.0%}"]
        for p in points
    )
    print_table(["Method", "Share", "KL", "First token, ms", "Repaired in all"], rows)
    corrected.reader.repair_share = Settings(model=None).repair_share
    print(f"\nOf {len(cases)} answers, {_right(corrected, cases)} of ours hold the gold,", end=" ")
    print(f"and {_right(empty, top_only)} from the top chunk alone.")
    _draw(points, f"{len(cases)} {data.name} prompts, {model.rpartition('/')[2]}").savefig(plot)


def _measure(
    engine: Engine, warm_up: list[Case], cases: list[Case], full: list[Reference]
) -> tuple[float, float, float]:
    """Every point starts alike: the templates' openings are in memory, and no chunk is."""
    engine.reader.drop_memory()
    for case in warm_up:
        answer(engine, replace(case, chunks=[]), 1)
    results = []
    for case, each in zip(cases, full, strict=True):
        engine.reader.shelf.hot.clear()
        results.append(measure(engine, case.messages, case.question.text, each.logits))
    kl, seconds, repaired = map(mean, zip(*results, strict=True))
    return kl, 1000 * seconds, repaired


def _right(engine: Engine, cases: list[Case]) -> int:
    return sum(contains_gold(answer(engine, case)[0], case.question.answers) for case in cases)


def _draw(points: list[Point], title: str) -> Figure:
    figure = Figure(figsize=(11, 5), dpi=100, layout="constrained")
    by_time, by_work = figure.subplots(1, 2, sharey=True)
    for method in dict.fromkeys(point.method for point in points):
        line = [point for point in points if point.method == method]
        by_time.plot([p.first_token_ms for p in line], [p.kl for p in line], "o-", label=method)
        repairing = [point for point in line if point.share is not None]
        by_work.plot([100 * p.repaired for p in repairing], [p.kl for p in repairing], "o-")
        for point in repairing:
            where, label = (point.first_token_ms, point.kl), f"{point.share:.0%}"
            by_time.annotate(label, where, (5, 4), textcoords="offset points", fontsize=8)
    figure.suptitle(f"Repair share: {title}")
    by_time.set(xlabel="Time to first token, ms", xlim=(0, None))
    by_time.set(ylabel="KL from the full prefill, nats a token", yscale="log")
    by_time.yaxis.set_major_formatter("{x:g}")
    by_work.set(xlabel="Stored tokens repaired by the end of the answer, %")
    for axes in (by_time, by_work):
        axes.grid(alpha=0.3, which="both")
    by_work.legend(*by_time.get_legend_handles_labels())
    return figure


if __name__ == "__main__":
    run(main)
