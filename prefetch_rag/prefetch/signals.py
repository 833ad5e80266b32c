"""Everything that the trained parts see of a token is read into one vector."""

import torch
from torch import Tensor

from prefetch_rag.model.decoder import Decoder
from prefetch_rag.prefetch.lexical import LexicalFeatures
from prefetch_rag.prefetch.signs import Signs

# These are the entropy, the top-two margin, the lexical features and the signs. The model's inner
# state follows them.
OUTER_WIDTH = 19 + len(Signs().as_features())


def read_signals(
    decoder: Decoder, index: int, lexical: LexicalFeatures, signs: Signs | None
) -> Tensor:
    """Read the predictor's inputs. Token 0 has none, as its scores may come from a cache.

    Parts of format 1 were trained without the signs, and are given none.
    """
    best, tokens = decoder.logits.topk(2)
    margin = float(best[0] - best[1])
    outer = [decoder.entropy, margin, *lexical.read(decoder, index, int(tokens[0]))]
    outer += signs.as_features() if signs else []
    return torch.cat([torch.tensor(outer, dtype=torch.float32), decoder.inner_state()])
