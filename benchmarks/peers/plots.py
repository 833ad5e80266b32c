"""The picture in the docs."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers.lineup import LIMIT, OURS
from benchmarks.peers.summary import TIMES_MS, Round


def draw(rounds: list[Round], title: str, path: Path) -> None:
    height = 0.6 + len(rounds) * (0.7 + 0.22 * len(rounds[0].samples))
    figure = Figure(figsize=(11, height), layout="constrained")
    figure.suptitle(f"{title}\nBars end at the median, and lines at the 95th percentile", size=10)
    grid = figure.subplots(len(rounds), len(TIMES_MS), sharey=True, squeeze=False)
    for each, row in zip(rounds, grid, strict=True):
        for name, axes in zip(TIMES_MS, row, strict=True):
            for arm in each.samples:
                if not (times := each.figures(arm).get(name)):
                    continue
                median, high = times["median_ms"], times["p95_ms"]
                axes.barh(arm, median, color=_colour(arm))
                axes.plot([median, high], [arm, arm], color="black", linewidth=0.8)
                axes.text(high, arm, f" {median:,.0f}", va="center", size=8)
            axes.set_title(f"{name}, ms: top {each.chunks}", size=10, loc="left")
            axes.tick_params(labelsize=8)
            axes.margins(x=0.15, y=0.02)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0][0].invert_yaxis()
    figure.savefig(path, dpi=100)


def _colour(arm: str) -> str:
    if arm.startswith("Ours"):
        return "#08519c" if arm == OURS else "#9ecae1"
    return "#fdae6b" if arm == LIMIT else "#969696"
