"""How much of a slow retriever's wait the reader is spared."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import typer

from benchmarks.data import Split, read_questions
from benchmarks.output import print_setup, print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.arms import (
    BASELINE,
    DEFAULT_RATE,
    INTERVAL,
    NEVER,
    NO_REUSE,
    ONCE,
    RULE,
    SYNC,
    TRAINED,
    Setup,
)
from benchmarks.prefetching.bench import Bench, Results, open_bench, pool_of, reports_of
from benchmarks.scoring import ratio_text
from benchmarks.task import Result
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.prefetch.needs import HORIZON_TOKENS
from prefetch_rag.reporting.report import RetrievalReport
from prefetch_rag.training.prefetch.run import PUBLISHED_RATE

HEADINGS = [
    *("Needs in 1,000: set, met", "Delay, ms", "Arm", "Retrievals in 1,000", "Used; lead"),
    "Needs served",
    *("Wait for each, ms", "Hidden", "Answer, s: mean, p95", "Sooner than sync", "Gold"),
]


def waits(
    data: Path,
    model: str = DEFAULT_MODEL,
    questions: int = 24,
    split: Split = "test",
    rate: Annotated[list[float] | None, typer.Option(help="Needs in 1,000 tokens.")] = None,
    delay: Annotated[list[int] | None, typer.Option(help="In milliseconds.")] = None,
    max_new_tokens: int = 64,
) -> None:
    """Every arm, at each rate of needs and each delay."""
    rates, delays = rate or [DEFAULT_RATE, PUBLISHED_RATE], delay or [0, 125, 500]
    arms = (SYNC, INTERVAL, RULE, TRAINED)
    setups = [Setup(arm, each, ms) for each in rates for ms in delays for arm in arms]
    middle = rates[-1], delays[(len(delays) - 1) // 2]
    setups += [
        Setup(ONCE, delay_ms=middle[1]),
        *(Setup(it, *middle) for it in (NO_REUSE, NEVER, BASELINE)),
    ]
    asked = read_questions(data, split)[:questions]
    with open_bench(model, asked, pool_of(data, asked), TOP_K, max_new_tokens) as bench:
        results = bench.run(setups)
    print_setup(bench.arms[NEVER, middle[0]].engine)
    if reports_of(results[setups[3]])[0].predictor != "trained":
        print("This model has no trained parts: the trained arms ran on the rule.")
    print(f"{len(asked)} {split} questions of {data.name}; {len(bench.pool)} passages.")
    print_table(HEADINGS, (_row(bench, results, setup) for setup in setups))
    _print_against_baseline(results, *middle)
    _print_ceilings(results)
    never = results[Setup(NEVER, *middle)]
    cost = bench.arms[NEVER, middle[0]].forecasting_s
    print(
        f"Signals, predictor and monitor: {1000 * cost / _tokens(never):.2f} ms a token, "
        f"{cost / (_writing_s(never) - cost):.1%} of the rest of decoding."
    )


def _tokens(results: list[Result]) -> int:
    return sum(each.tokens for each in results)


def _wait_s(results: list[Result]) -> float:
    return sum(each.retrieval_wait_s for each in reports_of(results))


def _joins_s(results: list[Result]) -> list[float]:
    return [it.join_s for each in reports_of(results) for it in each.retrievals if it.join_s]


def _totals_s(results: list[Result]) -> list[float]:
    return [each.total_s for each in results]


def _writing_s(results: list[Result]) -> float:
    after_first = sum(each.total_s - each.first_token_s for each in results)
    return after_first - _wait_s(results) - sum(_joins_s(results))


def _fetches(results: list[Result]) -> list[RetrievalReport]:
    """The first record of each fetch, which may have made two retrievals."""
    reports = reports_of(results)
    return [
        it for each in reports for it in {r.fired_at: r for r in each.retrievals[::-1]}.values()
    ]


def _served(results: list[Result]) -> list[RetrievalReport]:
    return [each for each in _fetches(results) if each.needed_at is not None and not each.error]


def _row(bench: Bench, results: Results, setup: Setup) -> list[object]:
    ours, sync = results[setup], results.get(setup._replace(arm=SYNC))
    reports, tokens, served = reports_of(ours), _tokens(ours), _served(ours)
    needs = sum(len(each.needs) for each in reports)
    made = sum(not each.cached for report in reports for each in report.retrievals)
    ahead = [each for each in _fetches(ours) if each.needed_at != each.fired_at]
    leads = [lead for each in served if (lead := (each.needed_at or 0) - each.fired_at)]
    # For each need that a fetch served: skipping a fetch hides no wait.
    wait = _wait_s(ours) / max(len(served), 1)
    theirs = _wait_s(sync) / max(len(_served(sync)), 1) if sync else 0
    return [
        f"{setup.rate:g}, {1000 * needs / tokens:.0f}",
        setup.delay_ms,
        setup.arm,
        f"{1000 * made / tokens:.0f}",
        f"{len(leads)} of {len(ahead)}; {fmean(leads or [0]):.1f}" if ahead else "-",
        f"{len(served)} of {needs}",
        f"{1000 * wait:.0f}",
        f"{1 - wait / theirs:.0%}" if served and theirs else "-",
        f"{fmean(_totals_s(ours)):.2f}, {np.percentile(_totals_s(ours), 95):.2f}",
        ratio_text(_totals_s(sync), _totals_s(ours)) if sync and sync is not ours else "-",
        f"{fmean(bench.gold(ours)):.2f}",
    ]


def _print_against_baseline(results: Results, rate: float, delay_ms: int) -> None:
    baseline, sync, trained = (
        results[Setup(it, rate, delay_ms)] for it in (BASELINE, SYNC, TRAINED)
    )
    print(
        f"\nTrained against the baseline: {ratio_text(_totals_s(trained), _totals_s(baseline))} of "
        f"its time, with {_tokens(trained)} tokens against {_tokens(baseline)}. Waiting is "
        f"{_wait_s(sync) / sum(_totals_s(sync)):.0%} of sync's time."
    )
    for name, each in (("stored KV", sync), ("a fresh prefill", baseline)):
        if joins := _joins_s(each):
            print(f"A join from {name}: {1000 * fmean(joins):.0f} ms, mean of {len(joins)}.")


def _print_ceilings(results: Results) -> None:
    for setup, sync in results.items():
        waited = [it.wait_s for each in reports_of(sync) for it in each.retrievals]
        if setup.arm == SYNC and any(waited):
            lead_s = HORIZON_TOKENS * _writing_s(sync) / _tokens(sync)
            covered = sum(min(each, lead_s) for each in waited) / sum(waited)
            print(
                f"At {setup.rate:g} and {setup.delay_ms} ms, a 10-token lead covers {covered:.0%}."
            )


def eager(
    data: Path,
    model: str = DEFAULT_MODEL,
    questions: int = 24,
    split: Split = "test",
    delay: int = 500,
) -> None:
    """An eager start on the bare question, against retrieving first."""
    asked = read_questions(data, split)[:questions]
    with open_bench(model, asked, pool_of(data, asked), TOP_K, 64) as bench:
        first = bench.new_arm(Setup(ONCE))
        started = bench.new_arm(Setup(TRAINED), eager_start=True, max_retrievals=0)
        started.leave_retrieval_to_the_llm()
        bench.arms = {Setup(ONCE)[:2]: first, Setup(TRAINED)[:2]: started}
        for arm in bench.arms.values():
            arm.answer("Hello")
        theirs, ours = bench.run([Setup(it, delay_ms=delay) for it in (ONCE, TRAINED)]).values()
    print_setup(started.engine)
    never = sum(each.first_grounded_s is None for each in reports_of(ours))
    print(f"{never} eager answers were never grounded; each counts its whole time.")
    firsts = [each.first_token_s for each in theirs]
    rows = {
        "First token, s": (firsts, [each.first_token_s for each in ours]),
        "First grounded token, s": (
            firsts,
            [it.first_grounded_s or it.total_s for it in reports_of(ours)],
        ),
        "Whole answer, s": (_totals_s(theirs), _totals_s(ours)),
        "Gold": (bench.gold(theirs), bench.gold(ours)),
    }
    print_table(
        [f"{len(asked)} questions", "Retrieving first", "Eager start", "Ratio"],
        (
            [name, f"{fmean(a):.2f}", f"{fmean(b):.2f}", ratio_text(b, a)]
            for name, (a, b) in rows.items()
        ),
    )
