"""`prefetch-rag train` trains a model's prefetching parts, and prints how well they score."""

import os
from pathlib import Path

from prefetch_rag.cli.indexing import name_problems
from prefetch_rag.cli.terminal import warn
from prefetch_rag.config import DEFAULT_NEED_RATE, Settings
from prefetch_rag.corpus.scan import Scan
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.training.prefetch.figures import WINNING_ERRORS
from prefetch_rag.training.prefetch.questions import read_questions
from prefetch_rag.training.prefetch.run import MIN_QUESTIONS, Outcome, train
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.files import make_private_dir, write_atomically

FIGURES = "figures.md"


def train_parts(
    settings: Settings, corpus: list[Path], question_files: list[Path], out: Path, limit: int | None
) -> bool:
    """Train and save the parts, and say whether the whole corpus could be read."""
    questions = read_questions(question_files)[:limit]
    if len(questions) < MIN_QUESTIONS:
        raise PrefetchRagError(
            f"training needs at least {MIN_QUESTIONS} questions, and hundreds to be of use; "
            f"got {len(questions)}"
        )
    scan = Scan(corpus, leave_out=[*question_files, out])
    passages, is_whole = scan.passages, name_problems(scan)
    known = {passage.document_id for passage in passages}
    if unknown := sorted({id for each in questions for id in each.gold_ids} - known):
        warn(f"warning: {len(unknown)} gold_ids are not in the corpus, such as {unknown[0]!r}")
    make_private_dir(out)
    if not os.access(out, os.W_OK):  # Fail now, and not after an hour's work.
        raise PrefetchRagError(f"cannot write to {out}")

    summary = _summary(train(LoadedModel(settings), passages, questions, out))
    write_atomically(out / FIGURES, summary.encode())
    print(printable(f"{summary}\nUse them with PrefetchConfig(predictor={str(out)!r})."))
    return is_whole


def _summary(outcome: Outcome) -> str:
    label, rate = outcome.label, DEFAULT_NEED_RATE
    lines = [
        f"Trained for {label.model} on {outcome.trained_on} model-labelled answers. These figures "
        f"are from {outcome.held_out} others.",
        "",
        "| Figure | Cases | Trained | Stand-in | Which is |",
        "| --- | ---: | ---: | ---: | --- |",
    ]
    for each in outcome.part_scores:
        scores = ["-" if it is None else f"{it:.3f}" for it in (each.trained, each.stand_in)]
        scores[0] += f" ± {WINNING_ERRORS * each.error:.3f}" if each.error else ""
        lines.append(
            f"| {' | '.join([each.figure, str(each.cases), *scores, each.stand_in_name])} |"
        )
    lines += [
        "",
        f"Defaults: entropy_threshold={label.curve.threshold(rate):.2f} ({rate:g} needs in 1,000 "
        f"tokens), fire_threshold={label.fire_threshold:.2f}, "
        f"reuse_threshold={label.reuse_threshold:.2f}, wait_for_context={label.waits}, "
        f"generate_queries={label.generates_queries}.\n",
    ]
    return "\n".join(lines)
