"""This benchmark measures what each codec costs in bytes, time and accuracy.

python -m benchmarks.storage FOLDER
"""

import shutil
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.cases import Case, make_cases, make_engine, reference
from benchmarks.data import Split
from benchmarks.divergence import Scorer
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import WORK
from benchmarks.workloads.records import make_records
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.engine.facade import Engine
from prefetch_rag.store.codecs import CODECS
from prefetch_rag.store.inspection import summarise

SCRATCH = "kv-scratch"
HEADINGS = ["Codec", "Bytes a token", "KL", "First token, ms", "Same digits"]


def main(
    data: Path,
    model: str = DEFAULT_MODEL,
    questions: int = 24,
    records: Annotated[int, typer.Option(help="Questions for an amount or a date.")] = 24,
    codec: Annotated[list[str] | None, typer.Option(help="By default, all.")] = None,
    quick: Annotated[bool, typer.Option(help="Add the transform of the quick fit.")] = True,
    calibration: str = "auto",
    split: Split = "test",
) -> None:
    passages, figures = make_cases(data, split, questions), _record_cases(records)
    shutil.rmtree(WORK / SCRATCH, ignore_errors=True)
    engines, sizes = {}, {}
    arms = {name: (name, calibration) for name in codec or CODECS}
    for name, (own, fit) in (
        arms | ({"quick fit": ("transform", "fitted")} if quick else {})
    ).items():
        store = f"{SCRATCH}/{name}"
        writer = make_engine(model, passages, store, codec=own, calibration=fit)
        texts = {chunk.text for case in passages for chunk in case.chunks}
        sizes[name] = summarise(writer.upkeep.model_folder).bytes // sum(
            len(writer.token_ids(it)) for it in texts
        )
        writer.upkeep.prebuild(chunk for case in figures for chunk in case.chunks)
        engines[name] = make_engine(model, [], store, calibration=calibration)
    print_setup(next(iter(engines.values())))
    scores, digits = _divergences(engines, passages), _same_digits(engines, figures)
    rows = (
        [name, sizes[name], f"{kl:.4f}", round(1000 * first_s), digits[name]]
        for name, (kl, first_s) in scores.items()
    )
    print_table(HEADINGS, rows)
    shutil.rmtree(WORK / SCRATCH)


def _record_cases(count: int) -> list[Case]:
    """Make cases of one record each, so that no look-alike makes the codec's KV go unused."""
    return [
        Case("records", "context first", question, [Chunk.of(it.page_content)])
        for question, found in make_records(count, seed=1)
        for it in found
        if " ".join(it.page_content.split()[3:5]).rstrip(".") in question.text
    ]


def _divergences(engines: dict[str, Engine], cases: list[Case]) -> dict[str, list[float]]:
    """Return each codec's mean KL from a full prefill and time to first token, taken in turns."""
    scorers = {name: Scorer(engine) for name, engine in engines.items()}
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for case in cases:
        logits = reference(next(iter(engines.values())), case).logits
        for name, scorer in scorers.items():
            scorer.engine.upkeep.unload_chunks()
            kl, report = scorer.divergence(case.messages, case.question.text, logits)
            found[name].append((kl, report.ttft_s or 0))
    return {name: list(map(mean, zip(*own, strict=True))) for name, own in found.items()}


def _same_digits(engines: dict[str, Engine], cases: list[Case]) -> dict[str, str]:
    """Count how many of a full prefill's digits each codec also writes, with no repair at all."""
    scorers = {name: Scorer(engine, repair_share=0) for name, engine in engines.items()}
    first, same, total = next(iter(engines.values())), dict.fromkeys(engines, 0), 0
    for case in cases:
        answer = reference(first, case).logits.argmax(-1).tolist()
        digits = [
            at for at, id in enumerate(answer) if first.tokenizer.decode(id).strip().isdigit()
        ]
        total += len(digits)
        for name, scorer in scorers.items():
            logits, _ = scorer.scores(case.messages, case.question.text, len(answer), answer)
            same[name] += sum(int(logits[at].argmax()) == answer[at] for at in digits)
    return {name: f"{count} of {total}" for name, count in same.items()}


if __name__ == "__main__":
    run(main)
