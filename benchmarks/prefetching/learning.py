"""How well the trained parts foresee needs on new questions, and what adaptation adds."""

import shutil
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.data import Split, read_questions
from benchmarks.output import print_setup, print_table
from benchmarks.prefetching.arms import DEFAULT_RATE, TRAINED, Arm, Setup
from benchmarks.prefetching.bench import open_bench, pool_of
from benchmarks.scoring import difference_text
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.config import Settings
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.prefetch.parts import SHIPPED, Parts
from prefetch_rag.training.prefetch import run
from prefetch_rag.training.prefetch.figures import HeldOut
from prefetch_rag.training.prefetch.questions import Question


def foresight(data: list[Path], questions: int = 60, split: Split = "test") -> None:
    """The shipped predictor's AUROC, on answers that are labelled as in training."""
    model, parts, rows = LoadedModel(Settings(model=DEFAULT_MODEL)), Parts.load(SHIPPED), []
    for folder in data:
        asked = read_questions(folder, split)[:questions]
        pool = [
            Passage(Chunk.of(it.page_content, it.id), "", str(it.id))
            for it in pool_of(folder, asked)
        ]
        work = run.work_folder(pool)
        plain = [Question(each.text, tuple(each.gold_ids)) for each in asked]
        judge = HeldOut(parts, run.label_all(model, run.open_index(work, pool), plain, work))
        for rate in (DEFAULT_RATE, run.PUBLISHED_RATE):
            entropy, rule = judge.need(rate)
            scores = (f"{it or 0:.2f}" for it in (entropy.trained, entropy.stand_in, rule.stand_in))
            rows.append([folder.name, len(judge.traces), entropy.cases, rate, *scores])
    print(model.name)
    print_table(["Set", "Answers", "Tokens", "Rate", "Trained", "Entropy", "Rule"], rows)


def adaptation(
    data: Path,
    model: str = DEFAULT_MODEL,
    learn: int = 60,
    questions: int = 24,
    rate: float = DEFAULT_RATE,
) -> None:
    """The reward on test questions, before and after adapting to the tune questions."""
    taught, asked = read_questions(data, "tune")[:learn], read_questions(data, "test")[:questions]
    with (
        tempfile.TemporaryDirectory() as folder,
        open_bench(model, asked, pool_of(data, taught + asked), 3, 64) as bench,
    ):
        bench.proxy.delay_s, file = 0.125, Path(folder, "adaptation.json")
        arm, rewards = bench.new_arm(Setup(TRAINED, rate), adaptation=file), []
        for question in taught:
            arm.answer(question.text)
        learnt = shutil.copy(file, file.with_suffix(".learnt"))
        for question in asked:
            arm.llm.reset_adaptation()
            arm.explores = False  # with nothing learnt, that is the policy without adaptation
            before = _reward(arm, question.text)
            arm.explores = True
            shutil.copy(learnt, file)
            rewards.append((before, _reward(arm, question.text)))
    print_setup(arm.engine)
    old, new = zip(*(pair for pair in rewards if all(pair)), strict=True)
    print(
        f"Mean reward on {len(old)} questions of {data.name}: {fmean(old):.3f} before, "
        f"{fmean(new):.3f} after {len(taught)} answers; {difference_text(new, old)}."
    )


def _reward(arm: Arm, question: str) -> float:
    report = arm.answer(question).report
    return (report and report.reward) or 0
