"""One calibration, within a budget of time: gather examples, train, and judge on held-out ones."""

import copy
import logging
import random
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration.drift import Drift
from prefetch_rag.reuse.calibration.folder import Learned, RepairModel
from prefetch_rag.reuse.calibration.quick_fit import OutOfTimeError
from prefetch_rag.reuse.corrections.features import FEATURES
from prefetch_rag.reuse.corrections.fitted import FITTED_SHARE
from prefetch_rag.reuse.corrections.network import CorrectionNetwork
from prefetch_rag.store.tensor_file import (
    MissError,
    TensorFile,
    checksum,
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
from prefetch_rag.training.reuse.fitting import fit_repair_model, new_correction
from prefetch_rag.training.reuse.mixture import Source, context_of, is_held_out
from prefetch_rag.training.reuse.simulation import Attribution, Simulation, attribute_divergence
from prefetch_rag.training.reuse.student import Student
from prefetch_rag.util.files import require_free_disk

logger = logging.getLogger(__name__)

# Where each stage ends, as a share of the budget.
GATHERED, SURVEYED, TRAINED, ATTRIBUTED, SENSED = 0.46, 0.49, 0.72, 0.78, 0.88
MAX_EXAMPLES_BYTES = 16 * 2**30
MAX_UNFIT = 20
MAX_EPOCHS = 3
SURVEY_EXAMPLES, ATTRIBUTION_EXAMPLES, CODEC_EXAMPLES, CODEC_HELD_OUT = 16, 100, 64, 8
RATE, WARM_UP_STEPS, SAVE_EVERY = 6e-3, 10, 10
TRAINING_SHARES = (0.04, 0.08, 0.15)
# The loss is the log of the KL and this, so that no kind of text outweighs the others.
KL_FLOOR = 0.005
# The repair share is lowered only if the held-out KL then stays below this.
LOW_SHARE, LOW_KL = 0.1, 0.015


class Outcome(NamedTuple):
    learned: Learned
    trained_on: int
    held_out: int
    fitted_kl: float
    before_kl: float
    after_kl: float
    """All at the quick fit's repair share, and without decode-time repair."""
    transform: TensorFile | None
    """Nothing if the earlier one is as good."""
    codec: CodecScore


class Run:
    """Its folder holds the examples and a checkpoint, from which the same run resumes."""

    def __init__(
        self,
        model: LoadedModel,
        student: Student,
        folder: Path,
        before: Learned | None,
        seconds: float,
        show: Callable[[float, str], None],
    ) -> None:
        self._model = model
        self._student = student
        self._folder = folder
        self._before = before
        self._seconds = seconds
        self._show = show
        self._correction = copy.deepcopy(before.correction) if before else None
        self._steps, self._done, self._began = 0, 0.0, time.monotonic()
        with suppress(MissError):
            tensors, metadata = read_tensor_file(folder / "checkpoint.safetensors")
            self._steps, self._done = int(metadata["steps"]), float(metadata["done"])
            if self._steps:
                self._correction = Learned.of(TensorFile(tensors, metadata)).correction
        self.is_resumed = self._done > 0

    def finish(self, drift: Drift, corpus: Source | None, transform: TensorFile | None) -> Outcome:
        numbers = self._gather(Teacher(self._model, drift), corpus)
        held_out = [number for number in numbers if is_held_out(number)]
        training = [number for number in numbers if not is_held_out(number)]
        if not (held_out and training):
            self._done, self._began = 0, time.monotonic()
            self._save()
            raise OutOfTimeError(f"only {len(numbers)} examples have been gathered")
        if not self._correction:
            surveyed = self._attributions(training[:SURVEY_EXAMPLES], None, SURVEYED)
            simulations = self._simulations(training[:SURVEY_EXAMPLES], LOW_SHARE)
            self._correction = new_correction(surveyed, simulations)
        correction = self._correction.to(self._model.runtime.device).requires_grad_()
        self._train(correction, training)
        correction.requires_grad_(False)
        attributions = self._attributions(training[:ATTRIBUTION_EXAMPLES], correction, ATTRIBUTED)
        # A few answers say less about the heads than an earlier calibration knew.
        is_enough = not self._before or len(attributions) >= ATTRIBUTION_EXAMPLES / 4
        repair = (
            self._before.repair
            if self._before and not is_enough
            else fit_repair_model(attributions)
        )
        codec = self._codec(training, held_out[:CODEC_HELD_OUT], transform)

        fitted = self._divergence(held_out, None, FITTED_SHARE)
        earlier = self._before and self._before.correction
        before = self._divergence(held_out, earlier, FITTED_SHARE) if earlier else fitted
        after = self._divergence(held_out, correction, FITTED_SHARE)
        is_low_enough = self._divergence(held_out, correction, LOW_SHARE) < LOW_KL
        learned = Learned(correction, repair, LOW_SHARE if is_low_enough else FITTED_SHARE)
        return Outcome(learned, len(training), len(held_out), fitted, before, after, *codec)

    def clean_up(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _progress(self, stage: str) -> float:
        done = self._done + (time.monotonic() - self._began) / self._seconds
        self._show(done, stage)
        return done

    def _path(self, number: int) -> Path:
        return self._folder / f"example-{number}.safetensors"

    def _gather(self, teacher: Teacher, corpus: Source | None) -> list[int]:
        paths = list(self._folder.glob("example-*"))
        numbers = sorted(int(path.stem.removeprefix("example-")) for path in paths)
        size, unfit = sum(path.stat().st_size for path in paths), 0
        # Going on from an earlier calibration takes new examples, also to judge by.
        seed = checksum(self._before.content()) if self._before else ""
        for number in count(max(numbers, default=-1) + 1):
            done = self._progress(f"gathering: {len(numbers)} examples")
            is_usable = any(map(is_held_out, numbers))
            if done > (GATHERED if is_usable else 1) or (size > MAX_EXAMPLES_BYTES and is_usable):
                break
            if example := teacher.example(context_of(number, corpus, seed)):
                require_free_disk(self._folder)
                example.save(self._path(number))
                numbers.append(number)
                size += self._path(number).stat().st_size
                self._save()
            elif (unfit := unfit + 1) > MAX_UNFIT and not numbers:
                raise PrefetchRagError(
                    "the model's window is too short for the calibration prompts"
                )
        return numbers

    def _simulations(self, numbers: list[int], *shares: float) -> Iterator[Simulation]:
        for number in numbers:
            try:
                example = Example.load(self._path(number), self._model.runtime.device)
            except MissError as miss:
                logger.warning("%s was left out: %s", self._path(number), miss)
                continue
            share = random.Random(self._steps).choice(shares)
            yield Simulation(example, self._model.encoder, share)

    def _attributions(
        self, numbers: list[int], correction: CorrectionNetwork | None, until: float
    ) -> list[Attribution]:
        attributions = []
        for simulation in self._simulations(numbers, LOW_SHARE):
            kv = simulation.kv(correction)
            # The first third of the layers hardly depends on what precedes a chunk.
            attributions.append(attribute_divergence(self._student, simulation, kv, len(kv) // 3))
            if self._progress("finding what matters") > until:
                break
        return attributions

    def _codec(
        self, training: list[int], held_out: list[int], earlier: TensorFile | None
    ) -> tuple[TensorFile | None, CodecScore]:
        sensitivity = Sensitivity(self._student)
        # Neighbours share their chunks.
        chosen = (training[::2] + training[1::2])[:CODEC_EXAMPLES]
        for simulation in self._simulations(chosen, FITTED_SHARE):
            sensitivity.add(simulation)
            if self._progress("fitting the codec") > SENSED:
                break

        def score(transform: TensorFile) -> CodecScore:
            return score_codec(self._student, transform, self._simulations(held_out, FITTED_SHARE))

        if (own := score(transform := sensitivity.transform())).kl > MAX_HELD_OUT_KL:
            own = score(transform := made_finer(transform, own.kl))
        if earlier and (was := score(earlier)).kl <= max(own.kl, MAX_HELD_OUT_KL):
            return (None, was) if was.bytes_a_token <= own.bytes_a_token else (transform, own)
        return transform, own

    def _train(self, correction: CorrectionNetwork, numbers: list[int]) -> None:
        optimiser = torch.optim.AdamW(correction.parameters(), betas=(0.9, 0.99))
        epochs = (random.Random(epoch).sample(numbers, len(numbers)) for epoch in range(MAX_EPOCHS))
        order = list(islice((number for epoch in epochs for number in epoch), self._steps, None))
        for step, simulation in enumerate(self._simulations(order, *TRAINING_SHARES), start=1):
            time_left = (TRAINED - self._progress(f"training: step {self._steps}")) / (
                TRAINED - SURVEYED
            )
            if time_left <= 0:
                break
            left = min(time_left, 1 - self._steps / (MAX_EPOCHS * len(numbers)))
            optimiser.param_groups[0]["lr"] = RATE * min(step / WARM_UP_STEPS, left)
            kl = self._student.divergence(simulation.example, simulation.kv(correction))
            (kl.mean() + KL_FLOOR).log().backward()
            if torch.nn.utils.clip_grad_norm_(correction.parameters(), 1.0).isfinite():
                optimiser.step()
            optimiser.zero_grad()
            self._steps += 1
            if self._steps % SAVE_EVERY == 0:
                self._save()
        self._save()

    @torch.no_grad()
    def _divergence(
        self, numbers: list[int], correction: CorrectionNetwork | None, share: float
    ) -> float:
        self._progress("judging")
        return mean(
            float(self._student.divergence(each.example, each.kv(correction)).mean())
            for each in self._simulations(numbers, share)
        )

    def _save(self) -> None:
        content = TensorFile({}, {})
        if self._correction:
            unfitted = RepairModel(torch.zeros(0), torch.zeros(FEATURES))
            content = Learned(self._correction, unfitted, LOW_SHARE).content()
        done = self._done + (time.monotonic() - self._began) / self._seconds
        metadata = content.metadata | {"steps": str(self._steps), "done": str(done)}
        write_tensor_file(
            self._folder / "checkpoint.safetensors", TensorFile(content.tensors, metadata)
        )
