"""This module turns a run's results into tables and a plot."""

from itertools import chain, product
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.output import print_table
from benchmarks.peers.results import OURS, Race, Results, Scored, Start
from benchmarks.scoring import mean_text, ratio_text
from benchmarks.workloads.judging import Judged
from prefetch_rag.reporting.scoring import Tally, contains_gold

COLOURS = {OURS: "#08519c", "llama.cpp": "#d95f02", "Ollama": "#636363"}


def print_tables(results: Results) -> None:
    races = results.of(Race)
    headings = ["File", "Peer", "Workload", "Its instructions", "Prompts", "Same prompt"]
    headings += ["Tokens: in, out", "Seconds: peer, ours", "First token", "Whole answer"]
    by_row: dict[tuple[str, str, str], list[Race]] = {}
    for race in chain(*races.values()):
        for peer, workload in product(race.instructions, ("all", race.workload)):
            by_row.setdefault((race.file, peer, workload), []).append(race)
    rows = ([*key, *_race_cells(key[1], by_row[key])] for key in sorted(by_row))
    print_table([*headings, "Right: peer, ours"], rows)
    print_table(
        ["File", "Prompts", "Computed", "KL", "Same text", "Right: full, ours", "Lost, won"],
        (
            [file, *_scored_cells([each for it in own for each in it.judged])]
            for file, own in results.of(Scored).items()
        ),
    )
    headings = ["File", "MB", "To the first stored chunk", "Peak memory until then"]
    rows = (_start_cells(it, races.get(file, [])) for file, (it,) in results.of(Start).items())
    print_table([*headings, "Peak memory while answering, less KV"], rows)


def _race_cells(peer: str, races: list[Race]) -> list[object]:
    ours = [it.answers[OURS] for it in races]
    firsts, wholes = zip(
        *(zip(*(it.seconds(arm) for it in races), strict=True) for arm in (peer, OURS)), strict=True
    )
    right = (
        sum(contains_gold(it.answers[arm].text, it.golds) for it in races) for arm in (peer, OURS)
    )
    shortest = (min(each.output_tokens for each in it.answers.values()) for it in races)
    return [
        " ".join(races[-1].instructions[peer]) or "none",
        len(races),
        sum(it.answers[peer].prompt_tokens == it.answers[OURS].prompt_tokens for it in races),
        f"{fmean(it.prompt_tokens for it in ours):.0f}, {fmean(shortest):.0f}",
        ", ".join(f"{fmean(each):.1f}" for each in wholes),
        ratio_text(*firsts),
        ratio_text(*wholes),
        ", ".join(map(str, right)),
    ]


def _scored_cells(judged: list[Judged]) -> list[object]:
    verdicts = [(bool(it.is_full_right), bool(it.is_right)) for it in judged]
    tally = Tally.of(verdicts)
    return [
        len(judged),
        f"{sum(it.computed_tokens for it in judged) / sum(it.prompt_tokens for it in judged):.0%}",
        mean_text([it.kl for it in judged], [it.compared_tokens for it in judged]),
        sum(it.text == it.full_text for it in judged),
        ", ".join(str(sum(each)) for each in zip(*verdicts, strict=True)),
        f"{tally.lost}, {tally.won}",
    ]


def _start_cells(start: Start, races: list[Race]) -> list[object]:
    answering_mb = max((it.peak_mb - it.kv_mb for it in races), default=0)
    return [
        start.file,
        f"{start.file_mb:,.0f}",
        f"{start.seconds:.0f} s, {start.seconds / start.prefill_s:.1f} prefills",
        *(
            f"{it / start.file_mb:.2f}x the file" if it else ""
            for it in (start.peak_mb, answering_mb)
        ),
    ]


def draw(races: dict[str, list[Race]], path: Path) -> None:
    """Draw each answer as a line from its first token to its end, over its prompt's length."""
    figure = Figure(figsize=(1 + 4.5 * len(races), 4.2), layout="constrained")
    panels = figure.subplots(1, len(races), sharey=True, squeeze=False)[0]
    for axes, (file, own) in zip(panels, races.items(), strict=True):
        for race in own:
            for arm in race.answers:
                # The arms stand side by side, so that none hides another.
                tokens = race.answers[OURS].prompt_tokens * (1 + 0.004 * list(COLOURS).index(arm))
                axes.plot([tokens] * 2, race.seconds(arm), "o-", color=COLOURS[arm], markevery=[1])
        axes.set_title(f"{file}\n{own[0].machine}", size=10)
        axes.set_xlabel("Tokens in the prompt")
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("Seconds: from the first token (line)\nto the whole answer (dot)")
    keys = [Line2D([], [], marker="o", color=it, label=arm) for arm, it in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=100)
