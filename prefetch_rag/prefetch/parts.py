"""This module reads and writes a folder of trained parts, and forecasts with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.prefetch.forecast import Forecast
from prefetch_rag.prefetch.needs import NeedCurve
from prefetch_rag.prefetch.network import WIDTH, WINDOW_TOKENS, Network, Scores
from prefetch_rag.prefetch.signals import SIGNS_START
from prefetch_rag.store.tensor_file import (
    AbsentError,
    MissError,
    TensorFile,
    read_tensor_file,
    write_tensor_file,
)

# Each format adds signs behind the predictor's other outer inputs.
FORMAT, READ_FORMATS = 3, ("1", "2", "3")
SHIPPED = Path(__file__).parent / "weights"
PREDICTOR, GENERATOR = "predictor.safetensors", "generator.safetensors"


class Label(BaseModel):
    """A label says which model the parts are for, and which defaults training chose."""

    model: str
    signature: str
    curve: NeedCurve
    levels: list[float]
    """These are the thresholds of the predictor's outputs, in rising order."""
    fire_threshold: float
    reuse_threshold: float
    beats_the_rule: bool = True
    """A shipped predictor that did not is used only where its folder is named."""
    waits: bool = False
    generates_queries: bool = False


@dataclass(frozen=True)
class Parts:
    folder: Path
    label: Label
    network: Network

    @classmethod
    def load(cls, folder: Path) -> Self:
        tensors, metadata = read_part(folder / PREDICTOR)
        try:
            label = Label.model_validate_json(metadata["label"])
            outer_width = tensors["outer.weight"].shape[1]
            with torch.device("meta"):
                network = Network(len(tensors["mean"]), len(label.levels), outer_width)
            network.load_state_dict(tensors, assign=True)
        except (KeyError, ValidationError, RuntimeError) as error:
            raise PrefetchRagError(f"{folder / PREDICTOR} is not a predictor") from error
        return cls(folder, label, network.eval())

    @property
    def sign_count(self) -> int:
        """Return how many of the signs these parts were trained with."""
        return self.network.outer.in_features - SIGNS_START

    def save(self) -> None:
        metadata = {"label": self.label.model_dump_json()}
        write_part(self.folder / PREDICTOR, TensorFile(self.network.state_dict(), metadata))

    def forecasts(self, scores: Scores, threshold: float) -> list[Forecast]:
        needs = scores.need.sigmoid().tolist()
        columns = (
            [float(np.interp(threshold, self.label.levels, row)) for row in needs],
            scores.sufficiency.sigmoid().tolist(),
            scores.clarity.sigmoid().tolist(),
            scores.wait.argmax(-1).tolist(),
        )
        return [Forecast(*row) for row in zip(*columns, strict=True)]


class Predictor:
    """The predictor runs the trained parts along one answer."""

    def __init__(self, parts: Parts, threshold: float) -> None:
        self._parts = parts
        self._threshold = threshold
        self._window = parts.network.places.new_zeros(WINDOW_TOKENS, WIDTH)

    def forecast(self, signals: Tensor) -> Forecast:
        network = self._parts.network
        self._window = torch.cat([self._window[1:], network.embed(signals[None])])
        return self._parts.forecasts(network(self._window[None]), self._threshold)[0]


def write_part(path: Path, content: TensorFile) -> None:
    write_tensor_file(path, TensorFile(content.tensors, content.metadata | {"parts": str(FORMAT)}))


def read_part(path: Path) -> TensorFile:
    try:
        content = read_tensor_file(path)
    except AbsentError:
        raise PrefetchRagError(
            f"{path.parent} holds no {path.name}: name a folder that `prefetch-rag train` wrote"
        ) from None
    except MissError as error:
        raise PrefetchRagError(f"cannot use {path}: {error}") from error
    if (found := content.metadata.get("parts")) not in READ_FORMATS:
        raise PrefetchRagError(f"{path} has parts format {found}; this version reads 1 to {FORMAT}")
    return content
