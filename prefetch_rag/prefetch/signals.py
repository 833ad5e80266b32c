"""Everything that the trained parts see of a token is read into one vector."""

import torch
from torch import Tensor

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.prefetch.lexical import LexicalFeatures
from prefetch_rag.prefetch.signs import Signs

# The entropy, the top-two margin and the lexical features come first, and then the signs. The
# model's inner state follows them.
SIGNS_START = 19
OUTER_WIDTH = SIGNS_START + len(Signs().as_features())


def read_signals(
    decoder: Decoder, index: int, lexical: LexicalFeatures, signs: list[float]
) -> Tensor:
    """Read the predictor's inputs. Token 0 has none, as its scores may come from a cache."""
    best, tokens = decoder.logits.topk(2)
    margin = float(best[0] - best[1])
    outer = [decoder.entropy, margin, *lexical.read(decoder, index, int(tokens[0])), *signs]
    return torch.cat([torch.tensor(outer, dtype=torch.float32), decoder.inner_state()])
