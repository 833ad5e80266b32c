"""The encoder chooses the codec and the transform that new entries are written with."""

from collections.abc import Callable

from torch import Tensor

from prefetch_rag.config import CodecName
from prefetch_rag.reuse.calibration.fitter import QuickFitter, ShouldStop
from prefetch_rag.store.codecs import CODECS, DEFAULT_CODEC
from prefetch_rag.store.codecs.transform import for_encoding
from prefetch_rag.store.model_store import ModelStore
from prefetch_rag.store.tensor_file import TensorFile


class EntryEncoder:
    def __init__(
        self, setting: CodecName, learned: Callable[[], TensorFile | None], fitter: QuickFitter
    ) -> None:
        self._setting = setting
        self._name = DEFAULT_CODEC if setting == "auto" else setting
        self._codec = CODECS[self._name]
        self._learned = learned
        self._fitter = fitter
        self._chosen: tuple[str, TensorFile] | None = None

    def accepts(self, codec: str) -> bool:
        """Say whether an entry may stay in this codec."""
        return self._setting in ("auto", codec)

    def prepare(self, store: ModelStore, should_stop: ShouldStop) -> None:
        """See that the store holds the transform, which may take a fit."""
        if self._codec.needs_transform:
            found = (
                self._learned() or store.transforms.best() or self._fitter.transform(should_stop)
            )
            name = store.add_transform(found)
            if not self._chosen or self._chosen[0] != name:
                self._chosen = name, for_encoding(found)

    def encode(self, kv: Tensor) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return an entry's tensors and its metadata."""
        name, transform = self._chosen or (None, None)
        label = {"codec": self._name} | ({"transform": name} if name else {})
        return self._codec.encode(kv, transform), label

    def size_of(self, kv: Tensor, store: ModelStore) -> int:
        """Return an entry's size in bytes, or an upper bound if no transform is fitted yet."""
        found = self._codec.needs_transform and (self._learned() or store.transforms.best())
        codec = CODECS["compact"] if found is None else self._codec
        tensors = codec.encode(kv, for_encoding(found) if found else None)
        return sum(each.nbytes for each in tensors.values())
