"""Speed and quality of real pipelines, from one run. Run it again to resume.

python -m benchmarks.workloads DATA --out FILE
"""

import json
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.data import Split, read_rows
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import WORK
from benchmarks.scoring import ratio_text
from benchmarks.workloads.measuring import Peers, Times, Turn, measure
from benchmarks.workloads.pipelines import WORKLOADS, Llms
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.stock import Stock
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Message

DECODING = Decoding(max_new_tokens=64)
WARM_UP = "Describe a ferry. " * 40
HEADINGS = [
    "Workload",
    "Prompts (timed on stock)",
    "Tokens",
    "Computed",
    "Stored, computed again",
    "First token: stock",
    "Whole answer: stock",
    "First token: off",
    "Whole answer: off",
    "KL",
    "Same answer",
    "Score: full, ours",
    "Kept",
]


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds the question sets.")],
    out: Annotated[Path, typer.Option(help="JSONL, with a line for each dialogue.")],
    model: str = DEFAULT_MODEL,
    rounds: Annotated[int, typer.Option(help="Of 79 prompts. 0 prints what --out holds.")] = 4,
    only: Annotated[list[str] | None, typer.Option(help="A workload. May be repeated.")] = None,
    at_most: Annotated[int, typer.Option(help="Dialogues of a workload in a round.")] = 100,
    rival: Annotated[str | None, typer.Option(help="A second arm's settings, as JSON.")] = None,
    rival_every: int = 1,
    more: Annotated[str, typer.Option("--settings", help="Of every arm, as JSON.")] = "{}",
    stock_every: Annotated[int, typer.Option(help="Time stock on every n-th dialogue.")] = 5,
    split: Split = "test",
) -> None:
    out.touch()
    if rounds:
        settings = {"model": model, "store": WORK / "kv", "prefetch": {"mode": "off"}}
        settings |= {"max_new_tokens": DECODING.max_new_tokens, "build_misses": False}
        settings |= json.loads(more)
        arms = {"default": Llms.of(**settings)}
        both = arms | ({rival: Llms.of(**settings | json.loads(rival))} if rival else {})
        engine = arms["default"].langchain._engine
        stock = Stock(model, engine.device, [Message("user", WARM_UP)])
        peers = Peers(
            engine.variant(reuse="off"), LoadedModel(Settings(model=model)), stock, DECODING
        )
        arms["default"].langchain.invoke(WARM_UP)
        print_setup(engine, stock.model.dtype)
        done = {(row["workload"], row["number"]) for row in read_rows(out)}
        sources = {it: enumerate(WORKLOADS[it].dialogues(data, split)) for it in only or WORKLOADS}
        for name, dialogues in [*sources.items()] * rounds:
            for number, dialogue in islice(dialogues, min(at_most, WORKLOADS[name].in_a_round)):
                if (name, number) not in done:
                    chosen = arms if number % rival_every else both
                    turns = measure(dialogue, chosen, peers, number % stock_every == 0)
                    _append(out, name, number, list(turns))
    _print(out)


def _append(out: Path, workload: str, number: int, turns: list[Turn]) -> None:
    row = {"workload": workload, "number": number, "turns": [it.model_dump() for it in turns]}
    with out.open("a", encoding="utf-8") as file:
        print(json.dumps(row), file=file)


def _print(out: Path) -> None:
    turns = [(row["workload"], Turn(**it)) for row in read_rows(out) for it in row["turns"]]
    for arm in dict.fromkeys(turn.arm for _, turn in turns):
        own = [(name, turn) for name, turn in turns if turn.arm == arm]
        groups = {name: [turn for its, turn in own if its == name] for name in WORKLOADS}
        groups["passages"] = groups["squad"] + groups["nq"]
        groups["tutorial"] = groups["manual"] + groups["meetings"]
        groups["with gold"] = [turn for _, turn in own if turn.is_gold]
        groups["all"] = [turn for _, turn in own]
        print(f"\n{arm}")
        print_table(HEADINGS, ([name, *_summary(some)] for name, some in groups.items() if some))
        for score, name in enumerate(("lack", "hold")):
            verdicts = [it.is_supported for it in groups["with gold"] if it.score == score]
            print(f"The verifier rejects {verdicts.count(False)} of the", end=" ")
            print(f"{len(verdicts)} answers that {name} the gold.")


def _summary(turns: list[Turn]) -> list[object]:
    def total(field: str) -> list[float]:
        return [getattr(turn, field) for turn in turns]

    timed = [(turn.stock, turn.ours) for turn in turns if turn.stock]
    return [
        f"{len(turns)} ({len(timed)})",
        round(mean(total("prompt_tokens"))),
        f"{sum(total('computed_tokens')) / sum(total('prompt_tokens')):.0%}",
        f"{sum(total('repaired_tokens')) / max(1, sum(total('stored_tokens'))):.0%}",
        *_speedups(timed),
        *_speedups([(turn.off, turn.ours) for turn in turns]),
        f"{mean(total('kl')):.4f}",
        f"{mean(turn.text == turn.full_text for turn in turns):.0%}",
        f"{mean(total('full_score')):.2f}, {mean(total('score')):.2f}",
        ratio_text(total("score"), total("full_score")),
    ]


def _speedups(pairs: list[tuple[Times, Times]]) -> list[str]:
    return [ratio_text([it[0][at] for it in pairs], [it[1][at] for it in pairs]) for at in (0, 1)]


if __name__ == "__main__":
    run(main)
