"""What `prefetch-rag calibrate` makes for a model, and where an LLM finds it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from prefetch_rag.config import Calibration
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.reuse.calibration.drift import Drift
from prefetch_rag.reuse.corrections.features import StoredTokens
from prefetch_rag.reuse.corrections.network import CorrectionNetwork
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
LEARNED = "learned.safetensors"
QUICK_FIT = "quick-fit.safetensors"
TRANSFORM = "transform.safetensors"
SHIPPED = Path(__file__).parent / "shipped"


class RepairModel(NamedTuple):
    """The divergence that a stale token causes in a row, in nats, is about the row's entropy, times
    the token's error, times the sum over heads of a weight and the squared attention."""

    head_weights: Tensor
    """`[layers, heads]`, zero in most layers."""
    error_weights: Tensor

    def errors(self, tokens: StoredTokens) -> Tensor:
        return (tokens.features @ self.error_weights).exp()


@dataclass(frozen=True)
class Learned:
    correction: CorrectionNetwork
    repair: RepairModel
    repair_share: float

    def content(self) -> TensorFile:
        tensors = self.correction.state_dict() | self.repair._asdict()
        return TensorFile(
            {name: it.cpu() for name, it in tensors.items()}, {"share": str(self.repair_share)}
        )

    @classmethod
    def of(cls, content: TensorFile) -> Self:
        tensors = dict(content.tensors)
        repair = RepairModel(*map(tensors.pop, RepairModel._fields))
        planes, _, width = tensors["mean"].shape
        with torch.device("meta"):  # random weights would move the user's generator on
            correction = CorrectionNetwork(planes, width)
        correction.load_state_dict(tensors, assign=True)
        return cls(correction.requires_grad_(False), repair, float(content.metadata["share"]))


@dataclass(frozen=True)
class CalibrationFolder:
    """A quick fit, and what was learnt on top of it, if any. Reading raises `MissError`."""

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

    def learned(self) -> Learned | None:
        if (self.path / QUICK_FIT).exists() and not (self.path / LEARNED).exists():
            self._read(QUICK_FIT)
            return None
        return Learned.of(self._read(LEARNED))

    def quick_fit(self) -> Drift:
        tensors, metadata = self._read(QUICK_FIT)
        if "absent" in metadata:
            return Drift(TensorFile({}, {"absent": metadata["absent"]}))
        own = (tensors["codes"] * tensors["scales"]).half()
        return Drift(TensorFile({"own": own, "place": tensors["place"].float()}, {}))

    def transform(self) -> TensorFile:
        return TensorFile(self._read(TRANSFORM).tensors, {"kind": "learned"})

    def save_transform(self, model: str, transform: TensorFile) -> None:
        write_tensor_file(self.path / TRANSFORM, TensorFile(transform.tensors, self._label(model)))

    def _label(self, model: str) -> dict[str, str]:
        return {"version": VERSION, "signature": self.signature, "model": model}

    def save(self, model: str, drift: Drift, learned: Learned | None) -> None:
        label = self._label(model)
        if learned:
            tensors, metadata = learned.content()
            write_tensor_file(self.path / LEARNED, TensorFile(tensors, metadata | label))
        tensors, metadata = drift.content
        if tensors:  # in 8 bits, with a scale for each input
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
    """The calibration that an LLM's setting stands for."""

    folder: CalibrationFolder | None
    learned: Learned | None
    note: str | None = None


ADVICE = (
    "stored KV had only the quick fit: `prefetch-rag calibrate --model {model}` learns a "
    "correction that needs less repair, and a codec that about halves the store"
)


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


def choose_calibration(setting: Calibration, signature: str, model: str) -> CalibrationChoice:
    if isinstance(setting, Path):
        folder = CalibrationFolder(setting.expanduser(), signature)
        try:
            learned = folder.learned()
        except MissError as miss:
            is_absent = isinstance(miss, AbsentError)
            cause = "`prefetch-rag calibrate --out` wrote none there" if is_absent else miss
            raise PrefetchRagError(f"cannot use the calibration in {setting}: {cause}") from miss
        return CalibrationChoice(folder, learned, None if learned else ADVICE.format(model=model))
    shipped = CalibrationFolder.shipped(signature)
    if setting == "fitted":
        return CalibrationChoice(shipped, None)
    fault = None
    for folder in filter(None, (CalibrationFolder.of_user(signature), shipped)):
        try:
            if learned := folder.learned():
                return CalibrationChoice(folder, learned, fault)
        except AbsentError:
            continue
        except MissError as miss:
            fault = f"the calibration in {folder.path} was not used: {describe(miss)}"
            logger.warning("%s", fault)
    return CalibrationChoice(shipped, None, fault or ADVICE.format(model=model))
