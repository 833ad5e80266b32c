"""Every codec implements the `Codec` interface."""

from abc import ABC, abstractmethod

from torch import Tensor

from prefetch_rag.store.tensor_file import TensorFile

Tensors = dict[str, Tensor]


class Codec(ABC):
    """A codec encodes a chunk's KV for its file, and decodes it again.

    KV is fp32 `[layers, key or value, heads, tokens, width]`, with keys before rotation.
    """

    needs_transform = False
    """A transform is fitted to the model, and the store keeps it beside the entries."""

    @abstractmethod
    def encode(self, kv: Tensor, transform: TensorFile | None) -> Tensors:
        """Return what is written to the file."""

    def unpack(self, stored: Tensors, transform: TensorFile | None) -> Tensors:
        """Return what is kept in memory. Layers come first, as a few are decoded at a time."""
        return stored

    @abstractmethod
    def decode(self, tensors: Tensors, rows: slice) -> Tensor:
        """Return the KV of some of the tokens as a new tensor."""
