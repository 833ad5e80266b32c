"""This benchmark counts the right answers that looking ahead wins and loses."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from langchain_core.documents import Document

from benchmarks.data import Question, Split
from benchmarks.output import print_table
from benchmarks.pipeline import join
from benchmarks.prefetching.ledger import Ledger, Row
from benchmarks.prefetching.options import Out, Questions
from benchmarks.prefetching.plain import PlainAnswers
from benchmarks.prefetching.workload import Workload, score
from benchmarks.task import TEMPLATE
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.reporting.scoring import Tally

SHORT_TEMPLATE, MAX_NEW_TOKENS = f"{TEMPLATE}\n\nAnswer in a few words.", 24
HEADINGS = ["Set", "Questions", "With other chunks", "Right of those: control, ours"]
HEADINGS += ["Lost, won", "Ours less the control"]

Verdicts = tuple[bool, bool]


def answers(
    data: list[Path],
    out: Out,
    model: str = DEFAULT_MODEL,
    dtype: str | None = None,
    questions: Questions = 100,
    split: Split = "test",
) -> None:
    """Compare looking ahead with retrieving as many chunks at once, without stored KV.

    A question for which both arms have the same prompt is a tie, and is not run. The sets take
    turns, so a run that was stopped can be summed up with fewer `questions`.
    """
    ledger = Ledger(out, command="answers", model=model, dtype=dtype)
    plain = PlainAnswers(model, dtype, MAX_NEW_TOKENS)

    def row(question: Question, arms: Sequence[list[Document]]) -> Row:
        prompts = [SHORT_TEMPLATE.format(context=join(it), question=question.text) for it in arms]
        return {"texts": [each["text"] for each in plain.to(prompts)]}

    def verdicts(workload: Workload, question: Question) -> Verdicts | None:
        ours = workload.ahead(question)
        arms = workload.top(question, len(ours)), ours
        if join(arms[0]) == join(ours):
            return None
        key = " ".join([question.id, *(str(each.id) for arm in arms for each in arm)])
        texts = ledger.get(key, partial(row, question, arms))["texts"]
        return bool(score(question, texts[0])), bool(score(question, texts[1]))

    workloads = [Workload(each, split, 1, questions) for each in data]
    measured: dict[str, list[Verdicts | None]] = {it.name: [] for it in workloads}
    for number in range(questions):
        for it in workloads:
            measured[it.name] += [verdicts(it, each) for each in it.questions[number : number + 1]]
    measured["all"] = [each for own in measured.values() for each in own]
    print_table(HEADINGS, (_summary(*each) for each in measured.items()))


def _summary(name: str, verdicts: list[Verdicts | None]) -> list[object]:
    tally = Tally.of([each or (False, False) for each in verdicts])
    low, high = tally.interval()
    run = [each for each in verdicts if each]
    return [
        name,
        len(verdicts),
        len(run),
        ", ".join(str(sum(arm)) for arm in zip(*run, strict=True)),
        f"{tally.lost}, {tally.won}",
        f"{(tally.won - tally.lost) / len(verdicts):+.2f} ({low:+.2f} to {high:+.2f})",
    ]
