"""What the model's scores say about its doubt."""

import torch
from torch import Tensor

from prefetch_rag.prefetch.policy import Signals


def read_signals(index: int, logits: Tensor) -> Signals:
    return Signals(index, entropy=float(torch.special.entr(logits.softmax(-1)).sum()))
