"""This module reads and writes the folders that `prefetch-rag calibrate` makes for a model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from prefetch_rag.config import Calibration
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.store.tensor_file import (
    AbsentError,
    MissError,
    TensorFile,
    read_metadata,
    read_tensor_file,
    write_tensor_file,
)
from prefetch_rag.util.files import cache_dir

logger = logging.getLogger(__name__)

VERSION = "1"
QUICK_FIT = "quick-fit.safetensors"
TRANSFORM = "transform.safetensors"
SHIPPED = Path(__file__).parent / "shipped"
# The rest of a file's metadata labels the folder, and is no part of the quick fit's name.
_QUICK_FIT_FACTS: tuple[str, ...] = ("absent", "noise")


@dataclass(frozen=True)
class CalibrationFolder:
    """A folder holds a quick fit and a learned codec. Reading either may raise `MissError`."""

    path: Path
    signature: str

    @classmethod
    def of_user(cls, signature: str) -> Self:
        return cls(cache_dir() / f"learned-v{VERSION}" / signature, signature)

    @classmethod
    def shipped(cls, signature: str) -> Self | None:
        for path in sorted(SHIPPED.glob(f"*/{QUICK_FIT}")):
            if read_metadata(path)["signature"] == signature:
                return cls(path.parent, signature)
        return None

    def check(self) -> None:
        self._read(QUICK_FIT)

    def quick_fit(self) -> QuickFit:
        tensors, metadata = self._read(QUICK_FIT)
        if tensors:
            own = (tensors["codes"] * tensors["scales"]).half()
            tensors = {"own": own, "place": tensors["place"].float()}
        kept = {name: it for name, it in metadata.items() if name in _QUICK_FIT_FACTS}
        return QuickFit(TensorFile(tensors, kept))

    def transform(self) -> TensorFile:
        return TensorFile(self._read(TRANSFORM).tensors, {"kind": "learned"})

    def save_transform(self, model: str, transform: TensorFile) -> None:
        write_tensor_file(self.path / TRANSFORM, TensorFile(transform.tensors, self._label(model)))

    def _label(self, model: str) -> dict[str, str]:
        return {"version": VERSION, "signature": self.signature, "model": model}

    def save(self, model: str, quick_fit: QuickFit) -> None:
        label = self._label(model)
        tensors, metadata = quick_fit.content
        if tensors:  # The weights are saved in 8 bits, with a scale for each input.
            scales = tensors["own"].float().abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            codes = (tensors["own"] / scales).round().to(torch.int8)
            tensors = {"codes": codes, "scales": scales, "place": tensors["place"].half()}
        write_tensor_file(self.path / QUICK_FIT, TensorFile(tensors, metadata | label))

    def _read(self, name: str) -> TensorFile:
        content = read_tensor_file(self.path / name)
        if (version := content.metadata.get("version")) != VERSION:
            raise MissError(f"it has the version {version!r}, not {VERSION!r}")
        if content.metadata.get("signature") != self.signature:
            raise MissError(f"it was made for another model, {content.metadata.get('model')!r}")
        return content


class CalibrationChoice(NamedTuple):
    """This is the folder that an LLM's setting stands for, and why another was passed over."""

    folder: CalibrationFolder | None
    note: str | None = None


def learned_transform(setting: Calibration, signature: str) -> TensorFile | None:
    if setting == "fitted":
        return None
    folders = [CalibrationFolder.of_user(signature), CalibrationFolder.shipped(signature)]
    if isinstance(setting, Path):
        folders = [CalibrationFolder(setting.expanduser(), signature)]
    for folder in filter(None, folders):
        try:
            return folder.transform()
        except AbsentError:
            continue
        except MissError as miss:
            logger.warning("the codec's transform in %s was not used: %s", folder.path, miss)
    return None


def choose_calibration(setting: Calibration, signature: str) -> CalibrationChoice:
    if isinstance(setting, Path):
        folder = CalibrationFolder(setting.expanduser(), signature)
        try:
            folder.check()
        except MissError as miss:
            is_absent = isinstance(miss, AbsentError)
            cause = "`prefetch-rag calibrate --out` wrote none there" if is_absent else miss
            raise PrefetchRagError(f"cannot use the calibration in {setting}: {cause}") from miss
        return CalibrationChoice(folder)
    fault = None
    if setting == "auto":
        folder = CalibrationFolder.of_user(signature)
        try:
            folder.check()
            return CalibrationChoice(folder)
        except AbsentError:
            pass
        except MissError as miss:
            fault = f"the calibration in {folder.path} was not used: {describe(miss)}"
            logger.warning("%s", fault)
    return CalibrationChoice(CalibrationFolder.shipped(signature), fault)
