"""What looking things up does to the answers, and what it costs where it is not needed."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.data import Question, Split, read_questions
from benchmarks.output import print_setup, print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.arms import DEFAULT_RATE, NO_REUSE, ONCE, SYNC, TRAINED, Setup
from benchmarks.prefetching.bench import Bench, Results, open_bench, pool_of, reports_of
from benchmarks.scoring import difference_text, f1, ratio_text
from prefetch_rag.cli import DEFAULT_MODEL

HEADINGS = [
    *("Set", "Questions", "Gold: once, sync, ours", "Less once", "Less sync"),
    *("F1: once, sync, ours", "Joins", "Time against once"),
]


def answers(
    data: list[Path],
    model: str = DEFAULT_MODEL,
    questions: Annotated[int, typer.Option(help="From each folder.")] = 24,
    split: Split = "test",
    rate: float = DEFAULT_RATE,
    top_k: int = TOP_K,
    subjects: Annotated[int, typer.Option(help="Ask this many questions in one.")] = 1,
    steps: Annotated[bool, typer.Option(help="Ask for the answer step by step.")] = False,
    reuse: Annotated[bool, typer.Option(help="Let the monitor skip fetches.")] = True,
    max_new_tokens: int = 64,
) -> None:
    """The default predictor against retrieving once and against `sync`, paired."""
    setups = [Setup(ONCE), Setup(SYNC, rate), Setup(TRAINED if reuse else NO_REUSE, rate)]
    for folder in data:
        single = read_questions(folder, split)[: questions * subjects]
        asked = [
            _as_one(single[at : at + subjects], steps) for at in range(0, len(single), subjects)
        ]
        with open_bench(model, asked, pool_of(folder, single), top_k, max_new_tokens) as bench:
            results = bench.run(setups)
            answered = [at for at, each in enumerate(asked) if _is_retrieved(bench, each)]
        if folder is data[0]:
            print_setup(bench.arms[setups[0][:2]].engine)
            print(f"Ours predicts with: {reports_of(results[setups[2]])[0].predictor}.")
            print_table(HEADINGS, [])
        for name, some in ((folder.name, range(len(asked))), ("with all gold retrieved", answered)):
            if some:
                print("|", " | ".join([name, *_row(bench, results, list(some))]), "|", flush=True)


def _as_one(questions: list[Question], steps: bool) -> Question:
    texts = [each.text for each in questions]
    if len(questions) > 1:
        texts = ["Answer each of these.", *(f"{n}. {text}" for n, text in enumerate(texts, 1))]
    return Question(
        questions[0].id,
        "\n".join(texts + steps * ["Explain your answer step by step."]),
        questions[0].answers
        if len(questions) == 1
        else [" ".join(q.answers[0] for q in questions)],
        [id for each in questions for id in each.gold_ids],
        [part for each in questions for part in each.parts or [each.answers]],
    )


def _is_retrieved(bench: Bench, question: Question) -> bool:
    return set(question.gold_ids) <= {each.id for each in bench.retriever.invoke(question.text)}


def _row(bench: Bench, results: Results, some: list[int]) -> list[str]:
    once, sync, ours = golds = [[bench.gold(each)[at] for at in some] for each in results.values()]
    f1s = [
        [f1(each[at].text, bench.questions[at].answers) for at in some] for each in results.values()
    ]
    plain, _, fetching = ([each[at] for at in some] for each in results.values())
    return [
        str(len(some)),
        ", ".join(f"{fmean(each):.2f}" for each in golds),
        difference_text(ours, once),
        difference_text(ours, sync),
        ", ".join(f"{fmean(each):.2f}" for each in f1s),
        str(sum(it.join_s > 0 for each in reports_of(fetching) for it in each.retrievals)),
        ratio_text([each.total_s for each in fetching], [each.total_s for each in plain]),
    ]
