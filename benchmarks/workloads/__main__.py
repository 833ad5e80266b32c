"""Count the right answers that stored KV keeps, or time it. Run a command again to resume.

python -m benchmarks.workloads answers DATA --out FILE
python -m benchmarks.workloads times DATA --out FILE
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Annotated, Literal, TypeVar

import typer
from pydantic import BaseModel

from benchmarks.data import Split, read_rows
from benchmarks.output import print_setup, print_table, run
from benchmarks.scoring import mean_text, ratio_text
from benchmarks.workloads.arm import ScoringArm
from benchmarks.workloads.judging import Judged, References, judge
from benchmarks.workloads.prompts import LONG_DOCUMENTS, WORKLOADS, Group, in_rounds
from benchmarks.workloads.timing import Timed, Timer, Times
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.reporting.scoring import Tally

Result = TypeVar("Result", bound=BaseModel)


def main(
    what: Literal["answers", "times"],
    data: Annotated[Path, typer.Argument(help="The folder that holds the question sets.")],
    out: Annotated[Path, typer.Option(help="JSONL, with a line for each group of prompts.")],
    model: str = DEFAULT_MODEL,
    rounds: Annotated[int, typer.Option(help="With 0, print what --out holds.")] = 24,
    only: Annotated[list[str] | None, typer.Option(help="A workload. May be repeated.")] = None,
    settings: Annotated[str, typer.Option(help="The LLM's settings, as JSON.")] = "{}",
    stock: Annotated[bool, typer.Option(help="Time stock transformers too.")] = True,
    split: Split = "test",
) -> None:
    out.touch()
    done = {(row["workload"], row["number"]) for row in read_rows(out)}
    groups = (it for it in in_rounds(data, split, only or [], rounds) if it[:2] not in done)
    if rounds and what == "answers":
        ours, references = ScoringArm(model, **json.loads(settings)), References(model)
        print_setup(ours.llm._engine)
        for name, number, group in groups:
            _append(out, name, number, list(judge(group, ours, references)))
    elif rounds:
        _time(Timer(model, stock, **json.loads(settings)), groups, out)
    (_print_answers if what == "answers" else _print_times)(out)


def _time(timer: Timer, groups: Iterator[tuple[str, int, Group]], out: Path) -> None:
    print_setup(timer.ours.llm._engine, timer.stock and timer.stock.model.dtype)
    for name, number, group in groups:
        if not group.is_chat:
            _append(out, name, number, [timer.time(group.prompts[0], number % 2 == 0)])


def _append(out: Path, workload: str, number: int, results: Sequence[BaseModel]) -> None:
    row = {"workload": workload, "number": number, "results": [it.model_dump() for it in results]}
    with out.open("a", encoding="utf-8") as file:
        print(json.dumps(row), file=file)


def _by_workload(out: Path, kind: type[Result]) -> dict[str, list[Result]]:
    rows = read_rows(out)
    parts = {name: [name] for name in WORKLOADS}
    parts |= {"long documents": list(LONG_DOCUMENTS), "all": list(WORKLOADS)}
    return {
        part: [kind(**it) for row in own for it in row["results"]]
        for part, names in parts.items()
        if (own := [row for row in rows if row["workload"] in names])
    }


def _print_answers(out: Path) -> None:
    parts = _by_workload(out, Judged)
    if first := [it for it in parts.get("all", []) if it.template == "question first"]:
        parts["question first"] = first
    headings = ["Workload", "Prompts", "Full prefills", "Computed", "KL"]
    headings += ["Same text", "Right: full, ours", "Lost, won", "Kept"]
    print_table(headings, ([name, *_judged_cells(some)] for name, some in parts.items()))
    for is_right, name in ((False, "wrong"), (True, "right")):
        verdicts = [it.is_supported for it in parts.get("all", []) if it.is_right is is_right]
        print(f"The verifier rejects {verdicts.count(False)} of {len(verdicts)} {name} answers.")


def _judged_cells(judged: list[Judged]) -> list[object]:
    tokens = [it.compared_tokens for it in judged]
    verdicts = [(bool(it.is_full_right), it.is_right) for it in judged if it.is_right is not None]
    full, ours = ([float(it[side]) for it in verdicts] for side in (0, 1))
    tally = Tally.of(verdicts)
    return [
        len(judged),
        sum(it.is_exact for it in judged),
        f"{sum(it.computed_tokens for it in judged) / sum(it.prompt_tokens for it in judged):.0%}",
        mean_text([it.kl for it in judged], tokens),
        f"{mean(it.text == it.full_text for it in judged):.0%}",
        f"{sum(full):.0f}, {sum(ours):.0f} of {len(verdicts)}",
        f"{tally.lost}, {tally.won}",
        ratio_text(ours, full),
    ]


def _print_times(out: Path) -> None:
    headings = ["Workload", "Prompts (on stock)", "Full prefills"]
    headings += [f"{it}: {peer}" for peer in ("stock", "off") for it in ("First token", "Whole")]
    rows = ([name, *_timed_cells(some)] for name, some in _by_workload(out, Timed).items())
    print_table([*headings, "Worst whole: off"], rows)


def _timed_cells(timed: list[Timed]) -> list[object]:
    on_stock = [(it.stock, it.ours) for it in timed if it.stock]
    return [
        f"{len(timed)} ({len(on_stock)})",
        sum(it.is_exact for it in timed),
        *_speedups(on_stock),
        *_speedups([(it.off, it.ours) for it in timed]),
        f"{min(it.off.total_s / it.ours.total_s for it in timed):.2f}x",
    ]


def _speedups(pairs: list[tuple[Times, Times]]) -> list[str]:
    return [ratio_text([it[0][at] for it in pairs], [it[1][at] for it in pairs]) for at in (0, 1)]


if __name__ == "__main__":
    run(main)
