"""KL against time and work, over the repair share, for the quick fit and for calibrations.

python -m benchmarks.curves FOLDER --plot FILE [--calibration DIR]...
"""

from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Annotated, NamedTuple

import typer
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.cases import TEMPLATES, Case, answer, make_cases, make_engine, reference
from benchmarks.data import Split
from benchmarks.divergence import Scorer
from benchmarks.output import print_setup, print_table, run
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.config import Calibration

SHARES = (0, 0.05, 0.1, 0.15, 0.3)


class Point(NamedTuple):
    calibration: str
    share: float
    kl: float
    first_token_ms: float
    repaired: float


def main(
    data: Path,
    plot: Path = Path("repair.png"),
    model: str = DEFAULT_MODEL,
    calibration: Annotated[
        list[Path] | None, typer.Option(help="Another line, under the folder's name.")
    ] = None,
    questions: int = 24,
    split: Split = "test",
) -> None:
    cases = make_cases(data, split, questions)
    settings: dict[str, Calibration] = {"Quick fit": "fitted"}
    settings |= {each.name: each for each in calibration or []} | {"Default": "auto"}
    engines = {name: make_engine(model, cases, calibration=it) for name, it in settings.items()}
    scorers = {
        (name, share): Scorer(engine, repair_share=share)
        for name, engine in engines.items()
        for share in SHARES
    }
    for scorer in scorers.values():  # the templates' openings are in memory, and no chunk is
        for case in cases[: len(TEMPLATES)]:
            answer(scorer.engine, replace(case, chunks=[]), 1)

    # The points take turns on each prompt, so that a slow minute costs them all alike.
    results: dict[tuple[str, float], list[tuple[float, float, float]]] = {}
    for case in cases:
        logits = reference(engines["Default"], case).logits
        for key, scorer in scorers.items():
            results.setdefault(key, []).append(_measure(scorer, case, logits))
    points = [Point(*key, *map(mean, zip(*own, strict=True))) for key, own in results.items()]

    print_setup(engines["Default"])
    rows = (
        [p.calibration, p.share, f"{p.kl:.4f}", round(p.first_token_ms), f"{p.repaired:.0%}"]
        for p in points
    )
    print_table(["Calibration", "Share", "KL", "First token, ms", "Repaired in all"], rows)
    _draw(points, f"{len(cases)} {data.name} prompts, {model.rpartition('/')[2]}").savefig(plot)


def _measure(scorer: Scorer, case: Case, logits: Tensor) -> tuple[float, float, float]:
    scorer.engine.unload_chunks()
    kl, report = scorer.divergence(case.messages, case.question.text, logits)
    stored = sum(len(scorer.engine.token_ids(chunk.text)) for chunk in case.chunks)
    return kl, 1000 * (report.ttft_s or 0), report.repaired_tokens / stored


def _draw(points: list[Point], title: str) -> Figure:
    figure = Figure(figsize=(11, 5), dpi=100, layout="constrained")
    by_time, by_work = figure.subplots(1, 2, sharey=True)
    for name in dict.fromkeys(point.calibration for point in points):
        line = [point for point in points if point.calibration == name]
        by_time.plot([p.first_token_ms for p in line], [p.kl for p in line], "o-", label=name)
        by_work.plot([100 * p.repaired for p in line], [p.kl for p in line], "o-")
        for point in line:
            where, label = (point.first_token_ms, point.kl), f"{point.share:.0%}"
            by_time.annotate(label, where, (5, 4), textcoords="offset points", fontsize=8)
    figure.suptitle(f"Repair share: {title}")
    by_time.set(xlabel="Time to first token, ms", xlim=(0, None))
    by_time.set(ylabel="KL from the full prefill, nats a token", yscale="log")
    by_time.yaxis.set_major_formatter("{x:g}")
    by_time.yaxis.set_minor_formatter("{x:g}")
    by_work.set(xlabel="Stored tokens repaired by the end of the answer, %")
    for axes in (by_time, by_work):
        axes.grid(alpha=0.3, which="both")
    by_work.legend(*by_time.get_legend_handles_labels())
    return figure


if __name__ == "__main__":
    run(main)
