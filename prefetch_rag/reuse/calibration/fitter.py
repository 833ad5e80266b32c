"""The fitter finds a new store's quick fit in the cache or in a folder, or else makes it."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration import survey
from prefetch_rag.reuse.calibration.folder import CalibrationFolder
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.preamble import model_id
from prefetch_rag.store.model_store import read_calibration, write_calibration
from prefetch_rag.store.tensor_file import MissError, TensorFile
from prefetch_rag.util.files import cache_dir
from prefetch_rag.util.heap import trim_heap
from prefetch_rag.util.progress import progress

logger = logging.getLogger(__name__)

VERSION = 2
# A process that is killed loses the work of about so many seconds.
SAVE_EVERY_S = 60
ShouldStop = Callable[[], bool]


class StoppedError(PrefetchRagError):
    """The work was stopped early.

    What was done is kept, and the next attempt goes on from there.
    """


class QuickFitter:
    def __init__(self, model: LoadedModel, given: CalibrationFolder | None) -> None:
        self._model = model
        self._model_id = model_id(model)
        self.given = given
        self._folder = cache_dir() / f"calibrations-v{VERSION}" / self._model_id

    def result(self, should_stop: ShouldStop = lambda: False) -> QuickFit:
        """Return the quick fit. A remembered one comes first: entries may be built with it."""
        if content := self._read("quick-fit"):
            return QuickFit(content)
        if self.given:
            try:
                return self.given.quick_fit()
            except MissError as miss:
                logger.warning("the quick fit in %s is made anew: %s", self.given.path, miss)
        finished, worker = self._survey(should_stop), self._model.runtime.worker
        quick_fit = worker.run(finished.quick_fit())
        self._write("quick-fit", quick_fit.content)
        self._finish(finished)
        del finished
        trim_heap()
        return quick_fit

    def transform(self, should_stop: ShouldStop) -> TensorFile:
        """Return the codec's transform for a model that has no learned one."""
        return self._read("transform") or self._finish(self._survey(should_stop))

    def _survey(self, should_stop: ShouldStop) -> survey.Survey:
        runtime = self._model.runtime
        found = survey.Findings.of(self._read("unfinished"), runtime.device)
        reader, saved_at = survey.Survey(self._model, found), time.monotonic()
        with progress("Calibrating this model (once)", reader.left, is_awaited=True) as advance:
            while reader.left:
                runtime.worker.run(reader.read_next())
                advance()
                stops = reader.left and should_stop()
                if stops or time.monotonic() > saved_at + SAVE_EVERY_S:
                    self._write("unfinished", found.content())
                    saved_at = time.monotonic()
                if stops:
                    total = found.prompts + reader.left
                    raise StoppedError(f"the quick fit has read {found.prompts} of {total} prompts")
        return reader

    def _finish(self, finished: survey.Survey) -> TensorFile:
        transform = self._model.runtime.worker.run(finished.transform())
        self._write("transform", transform)
        with suppress(OSError):
            (self._folder / "unfinished.safetensors").unlink()
        return transform

    def _read(self, name: str) -> TensorFile | None:
        with suppress(MissError):
            return read_calibration(self._folder / f"{name}.safetensors", self._model_id)
        return None

    def _write(self, name: str, content: TensorFile) -> None:
        path = self._folder / f"{name}.safetensors"
        try:
            write_calibration(path, self._model_id, content)
        except OSError as error:
            logger.warning("cannot save %s: %s", path, describe(error))
