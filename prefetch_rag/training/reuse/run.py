"""A calibration fits the codec within a budget of time, and judges it on held-out examples."""

import time
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.reuse.calibration.fitter import StoppedError
from prefetch_rag.store.tensor_file import (
    MissError,
    TensorFile,
    read_tensor_file,
    write_tensor_file,
)
from prefetch_rag.training.reuse.codec import (
    MAX_HELD_OUT_KL,
    CodecScore,
    Sensitivity,
    made_finer,
    score_codec,
)
from prefetch_rag.training.reuse.examples import Example, Teacher
from prefetch_rag.training.reuse.mixture import Source, context_of, is_held_out
from prefetch_rag.training.reuse.student import Student

# Fitting, and then gathering the held-out examples, end at these shares of the budget.
FIT_UNTIL, GATHER_UNTIL = 0.65, 0.75
MIN_EXAMPLES, MAX_EXAMPLES, MAX_HELD_OUT = 4, 64, 8
# A new transform replaces an earlier one whose entries are at least so many times larger.
MIN_GAIN = 1.05
# After so many contexts in a row that do not fit the window, none is expected to.
MAX_UNFIT = 400


class Outcome(NamedTuple):
    trained_on: int
    held_out: int
    transform: TensorFile | None
    """This is None if the earlier transform is as good."""
    score: CodecScore


class Run:
    """A run resumes from its checkpoint, which holds sums over all examples and no text."""

    def __init__(
        self,
        teacher: Teacher,
        student: Student,
        corpus: Source | None,
        checkpoint: Path,
        seconds: float,
        show: Callable[[float, str], None],
    ) -> None:
        self._teacher = teacher
        self._student = student
        self._corpus = corpus
        self._checkpoint = checkpoint
        self._seconds = seconds
        self._show = show
        self._began = time.monotonic()
        try:
            saved = read_tensor_file(checkpoint)
        except MissError:
            saved = None
        self._sensitivity = Sensitivity(student, saved)
        self._next = int(saved.metadata["next"]) if saved else 0
        self.is_resumed = saved is not None

    def finish(self, earlier: TensorFile | None) -> Outcome:
        self._fit()
        held_out = []
        for _, example in islice(self._examples(0, held_out=True), MAX_HELD_OUT):
            held_out.append(example)
            if self._progress("judging") > GATHER_UNTIL:
                break
        transform: TensorFile | None
        transform = own = self._sensitivity.transform()
        if (score := score_codec(self._student, own, held_out)).kl > MAX_HELD_OUT_KL:
            transform = own = made_finer(own, score.kl)
            score = score_codec(self._student, own, held_out)
        if earlier:
            was = score_codec(self._student, earlier, held_out)
            is_as_close = was.kl <= max(score.kl, MAX_HELD_OUT_KL)
            if is_as_close and was.bytes_a_token <= MIN_GAIN * score.bytes_a_token:
                transform, score = None, was
        return Outcome(self._sensitivity.count, len(held_out), transform, score)

    def _fit(self) -> None:
        sensitivity, examples = self._sensitivity, self._examples(self._next, held_out=False)
        for number, example in islice(examples, max(0, MAX_EXAMPLES - sensitivity.count)):
            sensitivity.add(example)
            content = TensorFile(sensitivity.tensors(), {"next": str(number + 1)})
            write_tensor_file(self._checkpoint, content)
            done = self._progress(f"fitting the codec: {sensitivity.count} examples")
            if sensitivity.count >= MIN_EXAMPLES and done > FIT_UNTIL:
                return
            if done > 1:
                raise StoppedError(f"only {sensitivity.count} examples have been read")

    def _examples(self, first: int, held_out: bool) -> Iterator[tuple[int, Example]]:
        unfit = 0
        for number in count(first):
            if is_held_out(number) != held_out:
                continue
            if example := self._teacher.example(context_of(number, self._corpus)):
                unfit = 0
                yield number, example
            elif (unfit := unfit + 1) > MAX_UNFIT:
                raise PrefetchRagError(
                    "the model's window is too short for the calibration prompts"
                )

    def _progress(self, stage: str) -> float:
        self._show(done := (time.monotonic() - self._began) / self._seconds, stage)
        return done
