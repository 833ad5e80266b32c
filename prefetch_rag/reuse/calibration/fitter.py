"""The fitter finds a new store's quick fit in the cache or in a folder, or else makes it."""

import logging
import math
import time
from contextlib import suppress

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration import regression
from prefetch_rag.reuse.calibration.folder import CalibrationFolder
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.calibration.quick_transform import quick_transform
from prefetch_rag.reuse.calibration.rehearsal import Rehearsal
from prefetch_rag.reuse.preamble import Preamble, model_id
from prefetch_rag.store.model_store import read_calibration, write_calibration
from prefetch_rag.store.tensor_file import MissError, TensorFile
from prefetch_rag.util.files import cache_dir
from prefetch_rag.util.progress import progress

logger = logging.getLogger(__name__)


class OutOfTimeError(PrefetchRagError):
    """What was done is kept, and the next attempt goes on from there."""


class QuickFitter:
    def __init__(self, model: LoadedModel, given: CalibrationFolder | None) -> None:
        self._model = model
        self._runtime = model.runtime
        self._encoder = model.encoder
        self._model_id = model_id(model)
        self.given = given
        self._folder = cache_dir() / f"calibrations-v{regression.VERSION}"
        self._name = f"{self._model_id}-{regression.TOPICS}.safetensors"

    def result(self, deadline: float = math.inf) -> QuickFit:
        """Return the quick fit. A remembered one comes first: entries may be built with it."""
        if content := self._read(self._name):
            return QuickFit(content)
        if self.given:
            try:
                return self.given.quick_fit()
            except MissError as miss:
                logger.warning("the quick fit in %s is made anew: %s", self.given.path, miss)
        return self._fit(deadline)

    def transform(self, quick_fit: QuickFit) -> TensorFile:
        """Return the codec's transform for a model that has no learned one."""
        name = f"transform-{self._model_id}-{quick_fit.name}.safetensors"
        if not (transform := self._read(name)):
            transform = self._runtime.worker.run(quick_transform(self._model, quick_fit))
            self._write(name, transform)
        return transform

    def _fit(self, deadline: float) -> QuickFit:
        runtime, unfinished = self._runtime, f"unfinished-{self._name}"
        preamble, saved = Preamble(runtime, self._encoder), self._read(unfinished)
        seen = regression.Observations.of(saved) if saved else regression.Observations()
        with progress(
            "Calibrating this model (once)", regression.TOPICS + 1 - seen.topics
        ) as advance:
            while seen.topics < regression.TOPICS:
                runtime.worker.run(regression.observe_next(runtime, self._encoder, preamble, seen))
                self._write(unfinished, seen.content())
                advance()
                if time.monotonic() > deadline:
                    raise OutOfTimeError(
                        f"the quick fit has read {seen.topics} of {regression.TOPICS} topics"
                    )
            quick_fit = runtime.worker.run(regression.solve(runtime, seen))
            quick_fit = quick_fit.with_noise(
                runtime.worker.run(Rehearsal(self._model, quick_fit).noise())
            )
            advance()
        self._write(self._name, quick_fit.content)
        with suppress(OSError):
            (self._folder / unfinished).unlink()
        return quick_fit

    def _read(self, name: str) -> TensorFile | None:
        with suppress(MissError):
            return read_calibration(self._folder / name, self._model_id)
        return None

    def _write(self, name: str, content: TensorFile) -> None:
        try:
            write_calibration(self._folder / name, self._model_id, content)
        except OSError as error:
            logger.warning("cannot save %s: %s", self._folder / name, describe(error))
