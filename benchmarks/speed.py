"""prefetch-rag against stock `ChatHuggingFace`: the same chain, questions and run.

python -m benchmarks.speed --data FOLDER
"""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.arms import Ours, Result, Stock, faster_stock
from benchmarks.data import SAMPLE, Question, Split, read_corpus, read_questions
from benchmarks.divergence import divergence
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import CONTEXT_FIRST, TOP_K, join, open_chroma
from benchmarks.scoring import contains_gold, ratio_text
from prefetch_rag import PrefetchConfig
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.model.chat import Message
from prefetch_rag.progress import progress

STOCK, OURS, PREFETCHING = "Stock", "Ours", "Ours, prefetching"
Results = dict[str, list[Result]]


def main(
    data: Annotated[Path, typer.Option(help="Holds corpus.jsonl and questions.jsonl.")] = SAMPLE,
    model: str = DEFAULT_MODEL,
    questions: Annotated[int, typer.Option(min=1, help="How many, at most.")] = 100,
    split: Split = "test",
    max_new_tokens: int = 128,
    answers: Annotated[Path | None, typer.Option(help="Write every answer here, as JSONL.")] = None,
) -> None:
    warm_up, *asked = read_questions(data, split)[: questions + 1]
    retriever = open_chroma(data).as_retriever(search_kwargs={"k": TOP_K})
    ours = Ours(
        model, retriever, max_new_tokens=max_new_tokens, prefetch=PrefetchConfig(mode="off")
    )
    ours.llm.prebuild(read_corpus(data))
    stock = faster_stock(model, retriever, max_new_tokens, warm_up.text)
    prefetching = Ours(model, retriever, max_new_tokens=max_new_tokens)
    arms: dict[str, Stock | Ours] = {STOCK: stock, OURS: ours, PREFETCHING: prefetching}
    for arm in arms.values():
        arm.answer(warm_up.text)

    results: Results = {name: [] for name in arms}
    divergences = []
    with progress("Answering", len(asked)) as advance:
        for number, question in enumerate(asked):
            for name in list(arms)[:: -1 if number % 2 else 1]:
                results[name].append(arms[name].answer(question.text))
            context = join(retriever.invoke(question.text))
            (message,) = CONTEXT_FIRST.format_messages(context=context, question=question.text)
            prompt = [Message("user", message.text)]
            divergences.append(divergence(ours.engine, prompt, question.text, stock.last_logits()))
            advance()

    print_setup(ours.engine, stock.dtype)
    print(f"{len(asked)} {split} questions of {data.name}, top {TOP_K}, KV read from disk.")
    print_table(["Mean; ratio (95% interval)", *results], _rows(results, asked))
    print(f"\nKL divergence of ours from stock's prefill: {mean(divergences):.4f} nats a token")
    for name in (OURS, PREFETCHING):
        print(f"{name}: {_account(results[name])}")
    if answers:
        _write_answers(answers, results, asked)


def _rows(results: Results, asked: list[Question]) -> list[list[str]]:
    rows = []

    def add(title: str, form: str, is_time: bool, value: Callable[[Result, int], float]) -> None:
        values = {
            name: [value(result, at) for at, result in enumerate(each)]
            for name, each in results.items()
        }
        cells = [format(mean(values[STOCK]), form)]
        for name in (OURS, PREFETCHING):
            above, below = (values[STOCK], values[name])[:: 1 if is_time else -1]
            cells.append(f"{mean(values[name]):{form}}; {ratio_text(above, below)}")
        rows.append([title, *cells])

    def per_token_ms(result: Result, _: int) -> float:
        return 1000 * (result.total_s - result.first_token_s) / max(result.tokens - 1, 1)

    add("First token, ms", ".0f", True, lambda result, _: 1000 * result.first_token_s)
    add("Each later token, ms", ".1f", True, per_token_ms)
    add("Whole answer, ms", ".0f", True, lambda result, _: 1000 * result.total_s)
    add("Output tokens", ".1f", False, lambda result, _: result.tokens)
    add("Contains the gold", ".2f", False, lambda r, at: contains_gold(r.text, asked[at].answers))
    return rows


def _account(results: list[Result]) -> str:
    reports = [result.report for result in results if result.report]
    prompt = sum(report.prompt_tokens for report in reports)
    written = max(1, sum(report.output_tokens for report in reports))
    return (
        f"{prompt / len(reports):.0f} prompt tokens, "
        f"{sum(report.reused_tokens for report in reports) / prompt:.0%} reused, "
        f"{sum(report.repaired_tokens for report in reports) / prompt:.0%} repaired; "
        f"{sum(not chunk.hit for report in reports for chunk in report.chunks)} misses; "
        f"{sum(report.drafted_tokens for report in reports) / written:.0%} of the output drafted; "
        f"{sum(len(report.retrievals) for report in reports)} retrievals mid-answer"
    )


def _write_answers(path: Path, results: Results, asked: list[Question]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for at, question in enumerate(asked):
            texts = {name: each[at].text for name, each in results.items()}
            print(
                json.dumps({"question": question.text, "gold": question.answers} | texts), file=file
            )


if __name__ == "__main__":
    run(main)
