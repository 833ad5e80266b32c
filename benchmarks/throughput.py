"""This benchmark compares several calls at once with one at a time, on the same questions.

python -m benchmarks.throughput FOLDER
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from langchain_core.runnables import Runnable

from benchmarks.data import read_corpus, read_questions
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import TOP_K, WORK, make_chain
from benchmarks.vectors import open_chroma
from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import Report, collect_reports
from prefetch_rag.cli import DEFAULT_MODEL

ESSAY = "Write a long essay on this: {}"


def main(data: Path, model: str = DEFAULT_MODEL, at_once: int = 8, rounds: int = 2) -> None:
    inner = open_chroma(data).as_retriever(search_kwargs={"k": TOP_K})
    retriever = AsyncPrefetchRetriever(retriever=inner)
    options: dict[str, Any] = {"model": model, "store": WORK / "kv", "build_misses": False}
    rag = PredictivePrefetchLLM(**options, retriever=retriever, max_new_tokens=64)
    rag.prebuild(read_corpus(data))
    plain = PredictivePrefetchLLM(**options, max_new_tokens=128)
    asked = [each.text for each in read_questions(data, "test")[: at_once * rounds]]
    essays = [ESSAY.format(question) for question in asked]
    loads: dict[str, tuple[Runnable[str, Any], list[str]]] = {
        f"Answers from the top {TOP_K}": (make_chain(retriever, rag), asked),
        "Essays without chunks": (plain | (lambda message: message.text), essays),
    }
    rows = []
    for name, (chain, prompts) in loads.items():
        seconds = {1: 0.0, at_once: 0.0}
        results: dict[int, list[tuple[str, Report]]] = {1: [], at_once: []}
        chain.invoke("Warm up.")
        for start in range(0, len(prompts), at_once):
            for threads in sorted(seconds, reverse=bool(start // at_once % 2)):
                # Otherwise the second run would reuse the first one's prompts.
                for llm in (rag, plain):
                    llm.forget([])
                began = time.perf_counter()
                results[threads] += _answers(chain, prompts[start : start + at_once], threads)
                seconds[threads] += time.perf_counter() - began
        tokens = {n: sum(report.output_tokens for _, report in results[n]) for n in results}
        same = sum(one[0] == many[0] for one, many in zip(*results.values(), strict=True))
        rows.append(
            [
                name,
                round(tokens[1] / len(prompts)),
                ", ".join(f"{tokens[n] / seconds[n]:.0f}" for n in seconds),
                f"{seconds[1] / seconds[at_once]:.1f}x",
                ", ".join(f"{median(it.ttft_s or 0 for _, it in results[n]):.2f}" for n in seconds),
                f"{same} of {len(prompts)}",
            ]
        )
    print_setup(rag._engine)
    both = f"1, {at_once} at once"
    headings = ["Tokens", f"Tokens a second: {both}", "Gain", f"First token, s: {both}", "Same"]
    print_table(["", *headings], rows)


def _answers(
    chain: Runnable[str, Any], prompts: list[str], threads: int
) -> list[tuple[str, Report]]:
    def answer(prompt: str) -> tuple[str, Report]:
        with collect_reports() as reports:
            return chain.invoke(prompt), reports[0]

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(answer, prompts))


if __name__ == "__main__":
    run(main)
