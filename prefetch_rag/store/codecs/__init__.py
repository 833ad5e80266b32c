"""How KV is written. To add a codec, list it here and in `config.CodecName`."""

from typing import Protocol

from torch import Tensor

from prefetch_rag.store.codecs.lossless import LosslessCodec
from prefetch_rag.store.codecs.ranged import CompactCodec, Int8Codec


class Codec(Protocol):
    """KV is fp32 `[layers, key or value, heads, tokens, width]`, with keys before rotation."""

    def encode(self, kv: Tensor) -> dict[str, Tensor]:
        """Every tensor has the layers first, because they are decoded a few at a time."""

    def decode(self, tensors: dict[str, Tensor], rows: slice) -> Tensor:
        """Some of the tokens, as a new tensor."""


# The names are part of the stored format.
CODECS: dict[str, Codec] = {
    "int8": Int8Codec(),
    "compact": CompactCodec(),
    "lossless": LosslessCodec(),
}
