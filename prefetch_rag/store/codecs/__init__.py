"""A codec decides how KV is written. To add one, list it here and in `config.CodecName`."""

from prefetch_rag.store.codecs.base import Codec
from prefetch_rag.store.codecs.lossless import LosslessCodec
from prefetch_rag.store.codecs.ranged import CompactCodec, Int8Codec
from prefetch_rag.store.codecs.transform import TransformCodec

# The names are part of the stored format.
CODECS: dict[str, Codec] = {
    "transform": TransformCodec("step"),
    "smallest": TransformCodec("coarse_step"),
    "int8": Int8Codec(),
    "compact": CompactCodec(),
    "lossless": LosslessCodec(),
}
DEFAULT_CODEC = "transform"
