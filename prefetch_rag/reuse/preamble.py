"""The preamble is the fixed, neutral text that every chunk is read behind.

A chunk read from the very start of a text would act as an attention sink wherever it was put.
"""

from datetime import datetime

from torch import Tensor

from prefetch_rag.chunk import content_hash
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import FORMAT

_TEXT = """Read the following passages, then answer the question.

A river that crosses a wide plain slows down and drops the silt it has carried from the hills. \
Over several centuries the bends grow wider, until a flood cuts through the neck of one and leaves \
a curved lake behind. Early surveyors recorded these changes on maps, which were usually redrawn \
every 20 or 30 years, and towns that had been built on the bank sometimes found themselves more \
than 2 miles (3 km) from the water.

Most public libraries sort their holdings by subject and then by author. The practice spread in \
the late 19th century, when collections became too large for a single printed list. According to \
one annual report, about 40% of all requests concerned only a small part of the shelves, so the \
committee voted to keep a second copy of those volumes in the reading room, "where anyone may \
consult them without delay".

"""
_CHUNK = "CHUNK-GOES-HERE"
# Some chat templates write the date, which must not rename every entry overnight.
FIXED_DAY = datetime(2025, 1, 15)


def preamble_ids(runtime: Runtime, encoder: PromptEncoder) -> list[int]:
    if not runtime.rotation:
        return []
    room = runtime.capabilities.tuned_length
    prompt = encoder.encode([Message("user", _TEXT[:room] + _CHUNK)], FIXED_DAY)
    opening = prompt.text.index(_CHUNK)
    ids = [id for id, end in zip(prompt.ids, prompt.ends, strict=True) if end <= opening]
    return ids[: room // 3]


def model_id(model: LoadedModel) -> str:
    """Return the name of a model's folder in a store. It hashes all that entries depend on."""
    runtime, encoder = model.runtime, model.encoder
    preamble = preamble_ids(runtime, encoder)
    return content_hash(f"{FORMAT} {runtime.fingerprint} {encoder.fingerprint} {preamble}")


class Preamble:
    def __init__(self, runtime: Runtime, encoder: PromptEncoder) -> None:
        self._runtime = runtime
        self._kv: KVCache | None = None
        self.ids = preamble_ids(runtime, encoder)
        self.max_chunk_tokens = runtime.capabilities.tuned_length - len(self.ids)

    def prefill_chunks(self, chunks: list[list[int]]) -> Steps[list[Tensor]]:
        """Return each chunk's KV in fp32, with its keys not rotated. Several must fit one step.

        The rows are rough, since a chunk that is read alone is off by far more than their rounding.
        """
        assert self._runtime.rotation
        start = len(self.ids)
        rows = range(start, stop := start + max(map(len, chunks)))
        with self._runtime.tuned_sequence() as sequence:
            sequence.reserve(stop)
            yield from self.fill(sequence, start)
            if len(chunks) > 1:
                turned = yield from sequence.compute_each(chunks, start)
            else:
                yield from sequence.compute(self.ids + chunks[0], rows, rough=rows)
                turned = [sequence.read(start, stop)]
            return [self._runtime.rotation.unrotated(kv, start) for kv in turned]

    def fill(self, sequence: TunedSequence, length: int) -> Steps[None]:
        """Give a sequence the KV of the preamble's first `length` tokens."""
        if self._kv is None:
            yield from sequence.compute(self.ids, range(len(self.ids)))
            self._kv = sequence.share(len(self.ids))
        sequence.restore(self._kv, length)
