"""python -m benchmarks.peers --data FOLDER"""

import json
import random
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.data import SAMPLE, Split, read_questions
from benchmarks.output import print_table, run
from benchmarks.peers.fidelity import divergences
from benchmarks.peers.job import Job
from benchmarks.peers.lineup import LIMIT, STOCK, Lineup
from benchmarks.peers.plots import draw
from benchmarks.peers.processes import Process, serve
from benchmarks.peers.summary import Round
from benchmarks.pipeline import TOP_K
from benchmarks.vectors import open_chroma
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.util.openmp import release_openmp_threads
from prefetch_rag.util.progress import progress

QUICK_QUESTIONS, SCORED_QUESTIONS = 3, 8
APPROXIMATE = ("ours", "llama_cpp_native", "openvino_native")


def main(
    data: Annotated[Path, typer.Option(help="Holds corpus.jsonl and questions.jsonl.")] = SAMPLE,
    model: str = DEFAULT_MODEL,
    questions: Annotated[int, typer.Option(min=1, help="With 5 chunks; a third else.")] = 24,
    chunks: Annotated[list[int] | None, typer.Option(help="By default 1, 5 and 10.")] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Arms with this in their name.")] = None,
    quick: Annotated[bool, typer.Option(help="3 questions, 5 chunks, fewer trials.")] = False,
    split: Split = "test",
    max_new_tokens: int = 64,
    out: Annotated[Path, typer.Option(help="Gets peers.json and peers.png.")] = Path("build"),
) -> None:
    quick = quick or data == SAMPLE  # it has too few questions for more
    asked, count = iter(read_questions(data, split)), QUICK_QUESTIONS if quick else questions
    # No question comes twice, or a cache of prompts would answer it.
    rounds = [
        Round(each, list(islice(asked, count if each == TOP_K else -(-count // 3))))
        for each in chunks or ([TOP_K] if quick else [1, TOP_K, 10])
    ]
    if not all(each.questions for each in rounds):
        raise typer.BadParameter(f"{data} has too few {split} questions for that")
    trials = [each.text for each in read_questions(data, "tune")[: 2 if quick else 3]]
    threads, capability = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    title = f"{model}, {data.name}; {cpu_name()} ({capability}), {threads} threads"
    vectors = open_chroma(data)
    # Only what the questions retrieve is stored. What a fetch finds beyond that is a miss.
    wanted = [(text, TOP_K) for text in trials]
    wanted += [(question.text, each.chunks) for each in rounds for question in each.questions]
    corpus = [it for text, count in wanted for it in vectors.similarity_search(text, count)]
    with serve(vectors) as port, ExitStack() as stack:
        base = Job("", model, port, threads, max_new_tokens)
        arms = Lineup(base, corpus, trials, quick).arms()
        jobs = {arm: job() for arm, job in arms.items() if not any(it in arm for it in skip or [])}
        release_openmp_threads()
        processes, starts = {}, {}
        for arm, job in jobs.items():
            began = time.perf_counter()
            processes[arm] = stack.enter_context(closing(Process(job)))
            processes[arm].answer(trials[0], TOP_K)
            starts[arm] = time.perf_counter() - began
            if job.options.get("compile"):
                processes[arm].answer(trials[1], 2 * max(each.chunks for each in rounds))
        print(title)
        rows = ([arm, f"{starts[arm]:.1f}", jobs[arm].options] for arm in jobs if LIMIT not in arm)
        print_table(["", "From starting to the first answer, s", "Settings"], rows)
        for each in rounds:
            _take_turns(processes, each)
            if STOCK in jobs:
                pairs = zip(each.questions[:SCORED_QUESTIONS], each.samples[STOCK], strict=False)
                answers = {question.text: sample.text for question, sample in pairs}
                scored = {arm: processes[arm] for arm in jobs if jobs[arm].module in APPROXIMATE}
                each.kl = divergences(replace(base, chunks=each.chunks), scored, answers)
            each.print_tables()

    out.mkdir(parents=True, exist_ok=True)
    figures = {each.chunks: {arm: each.figures(arm) for arm in jobs} for each in rounds}
    settings = {arm: job.options for arm, job in jobs.items()}
    whole = {"setup": title, "settings": settings, "start_s": starts, "chunks": figures}
    (out / "peers.json").write_text(json.dumps(whole, indent=1))
    draw(figures, title, out / "peers.png")


def _take_turns(processes: dict[str, Process], round: Round) -> None:
    round.samples = {arm: [] for arm in processes}
    with progress(f"Answering from the top {round.chunks}", len(round.questions)) as advance:
        for question in round.questions:
            for arm in random.Random(question.id).sample(list(processes), len(processes)):
                round.samples[arm].append(processes[arm].answer(question.text, round.chunks))
            advance()


run(main)
