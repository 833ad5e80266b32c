"""The token loop asks a row of logits for its best token and its entropy."""

import torch
from torch import Tensor


class Summarised(Tensor):
    """This is a row of logits on a device, whose step has already sent these figures to the host.

    Anything that is computed from it is a plain tensor, so the figures cannot go stale.
    """

    best: int
    entropy: float
    chosen: int | None
    """The call's sampler chose this token within the step, if it chose one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, logits: Tensor, best: int, entropy: float, chosen: int | None) -> "Summarised":
        row = logits.as_subclass(cls)
        row.best, row.entropy, row.chosen = best, entropy, chosen
        return row


def best_token(logits: Tensor) -> int:
    return logits.best if isinstance(logits, Summarised) else int(logits.argmax())


def entropy(logits: Tensor) -> float:
    """Return the entropy of one row of logits, in nats."""
    if isinstance(logits, Summarised):
        return logits.entropy
    logs = logits.log_softmax(-1).clamp_min_(-80)  # below it, `exp` is slow on denormals
    return -float(torch.dot(logs.exp(), logs))
