"""`prefetch-rag calibrate` makes a model's quick fit, and learns its codec."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from prefetch_rag.chunk import content_hash
from prefetch_rag.cli.indexing import name_problems
from prefetch_rag.cli.terminal import warn
from prefetch_rag.config import Calibration, Settings
from prefetch_rag.corpus.scan import Scan
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.loading import load_stock, text_model
from prefetch_rag.reuse.calibration.fitter import QuickFitter, StoppedError
from prefetch_rag.reuse.calibration.folder import (
    QUICK_FIT,
    CalibrationFolder,
    choose_calibration,
    learned_transform,
)
from prefetch_rag.reuse.preamble import model_id
from prefetch_rag.training.reuse.examples import Teacher
from prefetch_rag.training.reuse.mixture import Source
from prefetch_rag.training.reuse.run import Outcome, Run
from prefetch_rag.training.reuse.student import Student
from prefetch_rag.training.reuse.topics import Corpus
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.files import cache_dir, make_private_dir
from prefetch_rag.util.progress import progress

# Where no bar can be shown, a line is written each time that so many more percent are done.
LINE_EVERY = 10


def calibrate_on_files(model: str, paths: list[Path], minutes: float, out: Path | None) -> bool:
    """Calibrate a model, and say whether every file could be read and the time was enough."""
    if not paths:
        return calibrate_model(model, None, "", minutes, out)
    scan = Scan(paths, leave_out=[out] if out else [], embedder=None)
    is_whole, texts = name_problems(scan), [passage.chunk.text for passage in scan.passages]
    name = content_hash("\0".join(texts))
    return calibrate_model(model, Corpus(texts).topic, name, minutes, out) and is_whole


def calibrate_model(
    model: str, corpus: Source | None, corpus_name: str, minutes: float, out: Path | None
) -> bool:
    deadline = time.monotonic() + 60 * minutes
    start: Calibration = out if out and (out / QUICK_FIT).exists() else "auto"
    loaded = LoadedModel(Settings(model=model))
    runtime, signature = loaded.runtime, loaded.signature
    if not runtime.rotation:
        raise PrefetchRagError(f"there is nothing to calibrate: {runtime.why_not_relocatable()}")
    folder = CalibrationFolder(out, signature) if out else CalibrationFolder.of_user(signature)
    make_private_dir(folder.path)
    if not os.access(folder.path, os.W_OK):  # Fail now, and not after an hour's work.
        raise PrefetchRagError(f"cannot write to {folder.path}")
    given = choose_calibration(start, signature).folder
    job = content_hash(f"{model_id(loaded)} {corpus_name} {folder.path.resolve()}")

    with _alone(checkpoint := cache_dir() / "calibrating" / f"{job}.safetensors"):
        try:
            quick_fit = QuickFitter(loaded, given).result(lambda: time.monotonic() > deadline)
            stock = text_model(load_stock(model, None).model)
            student = Student(stock, runtime.device, runtime.rotation)
            with _shown() as show:
                seconds = max(deadline - time.monotonic(), 1)
                run = Run(Teacher(loaded, quick_fit), student, corpus, checkpoint, seconds, show)
                if run.is_resumed:
                    warn("Resuming an unfinished calibration.")
                outcome = run.finish(earlier := learned_transform(start, signature))
        except StoppedError as error:
            warn(f"error: out of time: {error}. Run it again to go on, or raise --minutes")
            return False
        folder.save(loaded.name, quick_fit)
        if transform := outcome.transform or earlier:
            folder.save_transform(loaded.name, transform)
        checkpoint.unlink(missing_ok=True)
    print(printable(_summary(outcome, out)))
    return True


@contextmanager
def _alone(checkpoint: Path) -> Iterator[None]:
    make_private_dir(checkpoint.parent)
    try:
        held = FileLock(checkpoint.with_suffix(".lock")).acquire(timeout=0)
    except Timeout:
        raise PrefetchRagError("another process is running this same calibration") from None
    with held:
        yield


@contextmanager
def _shown() -> Iterator[Callable[[float, str], None]]:
    percent = 0

    def show(done: float, stage: str) -> None:
        nonlocal percent
        before, percent = percent, min(100, int(100 * done))
        for _ in range(before, percent):
            advance(stage)
        if percent // LINE_EVERY > before // LINE_EVERY and not sys.stderr.isatty():
            warn(f"{percent}% of the time: {stage}")

    with progress("Calibrating", 100) as advance:
        yield show


def _summary(outcome: Outcome, out: Path | None) -> str:
    lines = [
        f"The codec {'was fitted' if outcome.transform else 'stays as it was'}: "
        f"{outcome.score.bytes_a_token:,.0f} bytes a token, at a KL of {outcome.score.kl:.4f} from "
        f"lossless entries.",
        f"The fit read {outcome.trained_on} contexts, and was judged on {outcome.held_out} others.",
    ]
    if out:
        lines.append(f"Use it with calibration={str(out)!r}.")
    elif outcome.transform:
        lines.append("Every LLM that is made on this model from now on uses it.")
    return "\n".join(lines)
