"""Answers from stored KV against a full prefill's, and what the verifier makes of them.

python -m benchmarks.quality FOLDER...
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.cases import TEMPLATES, Case, answer, make_cases, make_engine, reference
from benchmarks.data import Split
from benchmarks.output import print_setup, print_table, run
from benchmarks.scoring import contains_gold, f1, ratio_text
from prefetch_rag import verify
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.stock import Stock
from prefetch_rag.progress import progress

# Stock's first token is timed on every n-th prompt. A prime, so that it meets every template.
TIME_STOCK_EVERY = 7


@dataclass
class Row:
    case: Case
    full: str
    ours: str
    kl: float
    prompt_tokens: int
    ours_s: float
    stock_s: float | None


def main(
    data: Annotated[list[Path], typer.Argument(help="Folders of corpus and questions.")],
    model: str = DEFAULT_MODEL,
    questions: Annotated[int, typer.Option(min=1, help="From each folder.")] = 100,
    split: Split = "test",
) -> None:
    cases = [case for folder in data for case in make_cases(folder, split, questions)]
    engine = make_engine(model, cases)
    stock = Stock(model, engine.runtime.model.device, cases[0].messages)
    answer(engine, cases[-1], 2)  # warm up
    rows = []
    with progress("Answering", len(cases)) as advance:
        for number, case in enumerate(cases):
            text, report = answer(engine, case)
            is_timed = number % TIME_STOCK_EVERY == 0
            stock_s = stock.answer(case.messages, 1).first_token_s if is_timed else None
            full = reference(engine, case)
            kl, ours_s = full.divergence_of(engine, case), report.ttft_s or 0
            rows.append(Row(case, full.text, text, kl, report.prompt_tokens, ours_s, stock_s))
            advance()

    print_setup(engine, stock.model.dtype)
    groups = {folder.name: [r for r in rows if r.case.data == folder.name] for folder in data}
    groups |= {name: [r for r in rows if r.case.template == name] for name in TEMPLATES}
    headings = ["", "Prompts", "Tokens", "Gold: full, ours", "Kept", "F1 kept", "KL", "First token"]
    summaries = ([name, *_summary(some)] for name, some in (groups | {"all": rows}).items() if some)
    print_table(headings, summaries)
    _print_verifier(rows)


def _summary(rows: list[Row]) -> list[object]:
    def scores(score: Callable[[str, list[str]], float], texts: list[str]) -> list[float]:
        return [
            score(text, row.case.question.answers) for text, row in zip(texts, rows, strict=True)
        ]

    ours, full = [row.ours for row in rows], [row.full for row in rows]
    gold = scores(contains_gold, ours), scores(contains_gold, full)
    timed = [row for row in rows if row.stock_s]
    speed = sum(row.stock_s or 0 for row in timed) / (sum(row.ours_s for row in timed) or 1)
    return [
        len(rows),
        round(mean(row.prompt_tokens for row in rows)),
        f"{mean(gold[1]):.2f}, {mean(gold[0]):.2f}",
        ratio_text(*gold),
        ratio_text(scores(f1, ours), scores(f1, full)),
        f"{mean(row.kl for row in rows):.3f}",
        f"{speed:.1f}x" if timed else "-",
    ]


def _print_verifier(rows: list[Row]) -> None:
    rejected: dict[bool, list[bool]] = {True: [], False: []}
    start = time.perf_counter()
    for row in rows:
        verdict = verify(row.ours, [c.text for c in row.case.chunks], row.case.question.text)
        rejected[contains_gold(row.ours, row.case.question.answers)].append(not verdict.supported)
    each_ms = 1000 * (time.perf_counter() - start) / len(rows)
    print(
        f"\nThe verifier rejects {sum(rejected[False])} of {len(rejected[False])} answers that "
        f"lack the gold, and {sum(rejected[True])} of {len(rejected[True])} that hold it, in "
        f"{each_ms:.1f} ms each."
    )


if __name__ == "__main__":
    run(main)
