"""What the model's scores say about its doubt."""

from torch import Tensor

from prefetch_rag.model.sampling import entropy
from prefetch_rag.prefetch.policy import Signals


def read_signals(index: int, logits: Tensor) -> Signals:
    return Signals(index, entropy(logits))
