"""This benchmark fetches in the middle of long answers, from a deliberately slow Chroma server.

Each arm is timed at the shorter delay. Timing never changes an answer, so its time at the longer
one follows from how early each fetch arrived. The round trips of both are timed on the same server.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import typer

from benchmarks.arms import Retriever
from benchmarks.data import Question, Split
from benchmarks.output import print_table
from benchmarks.pipeline import TOP_K
from benchmarks.prefetching.ledger import Ledger, Row
from benchmarks.prefetching.options import K, Out, Questions, Subjects
from benchmarks.prefetching.runner import Runner, handing_over
from benchmarks.prefetching.server import Proxy, slow_chroma
from benchmarks.prefetching.workload import Workload
from benchmarks.scoring import difference_text, ratio_text
from prefetch_rag.cli import DEFAULT_MODEL

DELAYS_IN_TOKENS = (2, 10)
ONCE, AS_MANY, STOPPING, SYNC, PREDICTIVE = ARMS = (
    "Retrieve once",
    "As many chunks at once",
    "Stop, retrieve and prefill",
    "sync",
    "predictive",
)
# The default budget would cut every arm's retrievals to the same number.
MAX_RETRIEVALS, TIMEOUT_S = 32, 600
ROUND_TRIPS = 5
HEADINGS = ["Arm", "Prompts", "Seconds"]
HEADINGS += [f"Time at {it}, against stopping" for it in DELAYS_IN_TOKENS]
HEADINGS += ["Retrievals", "Against stopping", "Tokens", "Chunks"]
HEADINGS += ["Score", "Less stopping", "Less as many at once"]


def table(
    data: list[Path],
    out: Out,
    model: str = DEFAULT_MODEL,
    dtype: str | None = None,
    questions: Questions = 50,
    split: Split = "test",
    subjects: Subjects = 1,
    k: K = TOP_K,
    max_new_tokens: int = 128,
    need_rate: float | None = None,
    predictor: Annotated[str, typer.Option(help="A folder of parts, auto or rule.")] = "auto",
    every_arm: Annotated[
        int | None, typer.Option(help="Past this many questions, skip sync and retrieving once.")
    ] = None,
) -> None:
    """Run every arm. Those that fetch share their definition of a need, and their queries.

    The retriever does not look ahead. Only `predictive` foresees, so only it has opening fetches.
    """
    method = {"need_rate": need_rate, "predictor": predictor}
    ledger = Ledger(
        out, command="table", model=model, dtype=dtype, tokens=max_new_tokens, k=k, **method
    )
    runner = Runner(model, subjects, dtype=dtype, max_new_tokens=max_new_tokens)
    method |= {"max_retrievals": MAX_RETRIEVALS, "timeout_s": TIMEOUT_S}
    calls: dict[str, dict[str, Any]] = {
        STOPPING: {"prefetch": method | {"mode": "sync"}, "reuse": "off"},
        SYNC: {"prefetch": method | {"mode": "sync"}},
        PREDICTIVE: {"prefetch": method | {"mode": "predictive"}},
    }
    workloads = [Workload(each, split, subjects, questions, k) for each in data]
    token_s = ledger.get("token", partial(_token_time, runner, workloads[0]))["token_s"]
    with slow_chroma() as server:
        served = cache(lambda workload: server.copy_of(workload.embedded))

        def retriever(workload: Workload, question: Question, k: int = k) -> Retriever:
            search = {"k": k} | workload.search_arguments(question)
            return served(workload).as_retriever(search_kwargs=search)

        def row(workload: Workload, question: Question, arm: str, k: int, seen: set[str]) -> Row:
            coming = workload.ahead(question) if arm == PREDICTIVE else workload.top(question, k)
            runner.store([*coming, *(workload.documents[id] for id in seen)])
            own, server.delay_s = retriever(workload, question, k), DELAYS_IN_TOKENS[0] * token_s
            return runner.measure(workload, question, own, **calls.get(arm, {}))

        def arms(workload: Workload, question: Question, is_whole: bool) -> dict[str, Row]:
            """Run the arms so that each finds stored the chunks that an earlier one fetched."""
            rows: dict[str, Row] = {}
            for arm in (*calls, ONCE, AS_MANY) if is_whole else (STOPPING, PREDICTIVE, AS_MANY):
                own_k = len(rows[PREDICTIVE]["ids"]) if arm == AS_MANY else k
                key = f"{workload.name} {question.id} {arm if arm in calls else own_k}"
                seen = {id for each in rows.values() for id in each["ids"]}
                rows[arm] = ledger.get(key, partial(row, workload, question, arm, own_k, seen))
            return rows

        for workload in workloads:
            whole = workload.questions[:every_arm]
            measured = [arms(workload, each, each in whole) for each in workload.questions]
            print(f"\n{workload.name}: {len(measured)} questions.")
            trips = []
            for delay in DELAYS_IN_TOKENS:
                timing = partial(_round_trip, server, delay * token_s, workload, retriever)
                trips.append(trip_s := ledger.get(f"{workload.name} {delay}", timing)["trip_s"])
                print(f"{delay} tokens are {1000 * delay * token_s:.0f} ms,", end=" ")
                print(f"and a round trip then takes {1000 * trip_s:.0f} ms.")
            print_table(HEADINGS, (_summary(arm, measured, trips) for arm in ARMS))


def _token_time(runner: Runner, workload: Workload) -> Row:
    """Time one step of the model behind a real prompt, without drafts."""
    question = workload.questions[0]
    call: dict[str, Any] = {"reuse": "off", "drafts": False, "max_new_tokens": 16}
    chunks = handing_over(workload.top(question, workload.k))
    return {"token_s": runner.run(question.text, chunks, **call).token_s}


def _round_trip(
    server: Proxy,
    delay_s: float,
    workload: Workload,
    retriever: Callable[[Workload, Question], Retriever],
) -> Row:
    times = []
    for question in workload.questions[:ROUND_TRIPS]:
        own = retriever(workload, question)
        server.delay_s, began = delay_s, time.perf_counter()
        own.invoke(question.text)
        times.append(time.perf_counter() - began)
    return {"trip_s": median(times)}


def answer_s(row: Row, longer_s: float) -> float:
    """Return an answer's time with longer round trips. Nothing hides the pipeline's own."""
    waits = (max(0, longer_s - spare_s) for spare_s in [0, *row["spare_s"]])
    return float(row["total_s"] + sum(waits))


def _summary(arm: str, measured: list[dict[str, Row]], trips: list[float]) -> list[object]:
    measured = [rows for rows in measured if arm in rows]
    ours, stopping, as_many = ([rows[it] for rows in measured] for it in (arm, STOPPING, AS_MANY))
    times = (
        ratio_text(*([answer_s(it, trip_s - trips[0]) for it in rows] for rows in (ours, stopping)))
        for trip_s in trips
    )
    counts = [[1 + len(it["fetches"]) for it in rows] for rows in (ours, stopping)]
    scores = [[it["score"] for it in rows] for rows in (ours, stopping, as_many)]
    return [
        arm,
        len(ours),
        f"{fmean(it['total_s'] for it in ours):.1f}",
        *times,
        f"{fmean(counts[0]):.2f}",
        ratio_text(*counts),
        f"{fmean(len(it['pieces']) for it in ours):.0f}",
        f"{fmean(len(it['ids']) for it in ours):.1f}",
        f"{fmean(scores[0]):.2f}",
        *(difference_text(scores[0], other) for other in scores[1:]),
    ]
