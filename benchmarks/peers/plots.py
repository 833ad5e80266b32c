"""The picture in the docs."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.peers.lineup import ALONE, LIMIT, OURS
from benchmarks.peers.summary import TIMES_MS


def draw(rounds: dict[int, dict[str, Any]], title: str, path: Path) -> None:
    """`rounds` holds each arm's figures, by the number of chunks."""
    height = 0.6 + sum(0.7 + 0.22 * len(arms) for arms in rounds.values())
    figure = Figure(figsize=(11, height), layout="constrained")
    figure.suptitle(f"{title}\nBars end at the median, and lines at the 95th percentile", size=10)
    grid = figure.subplots(len(rounds), len(TIMES_MS), sharey=True, squeeze=False)
    for (chunks, arms), row in zip(rounds.items(), grid, strict=True):
        for name, axes in zip(TIMES_MS, row, strict=True):
            for arm, figures in arms.items():
                if not (times := figures.get(name)):
                    continue
                median, high = times["median_ms"], times["p95_ms"]
                axes.barh(arm, median, color=_colour(arm))
                axes.plot([median, high], [arm, arm], color="black", linewidth=0.8)
                axes.text(high, arm, f" {median:,.0f}", va="center", size=8)
            axes.set_title(f"{name}, ms: top {chunks}", size=10, loc="left")
            axes.tick_params(labelsize=8)
            axes.locator_params(axis="x", nbins=5)
            axes.margins(x=0.15, y=0.02)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0][0].invert_yaxis()
    figure.savefig(path, dpi=100)


def _colour(arm: str) -> str:
    if arm.startswith(OURS):
        return "#9ecae1" if arm.startswith(ALONE) else "#08519c"
    return "#fdae6b" if arm.startswith(LIMIT) else "#969696"
