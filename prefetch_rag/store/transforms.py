"""The store keeps each transform that a model's entries were coded with, named by its content."""

from contextlib import suppress
from pathlib import Path

from prefetch_rag.store.tensor_file import (
    SUFFIX,
    MissError,
    TensorFile,
    checksum,
    read_tensor_file,
    write_tensor_file,
)
from prefetch_rag.util.files import list_dir


def name_of(transform: TensorFile) -> str:
    return f"{transform.metadata['kind']}-{checksum(transform)}"


class Transforms:
    def __init__(self, model_store: Path) -> None:
        self.folder = model_store / "transforms"
        self._loaded: dict[str, TensorFile] = {}

    def path(self, name: str) -> Path:
        return self.folder / (Path(name).name + SUFFIX)

    def get(self, name: str) -> TensorFile:
        """Return a transform from memory or from its file, or raise `MissError`."""
        if name not in self._loaded:
            self._loaded[name] = self.read(name)
        return self._loaded[name]

    def read(self, name: str) -> TensorFile:
        """Read a transform from its file, or raise `MissError`."""
        with suppress(MissError, KeyError):
            if name_of(transform := read_tensor_file(self.path(name))) == name:
                return transform
        raise MissError("the transform that it was coded with is missing or damaged")

    def best(self) -> TensorFile | None:
        """Return a learned transform if there is one, or else a fitted one."""
        for path in sorted(list_dir(self.folder), reverse=True):
            with suppress(MissError):
                return self.read(path.stem)
        return None

    def add(self, transform: TensorFile) -> str:
        try:
            self.read(name := name_of(transform))
        except MissError:
            write_tensor_file(self.path(name), transform)
        return name
