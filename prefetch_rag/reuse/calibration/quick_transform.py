"""This module fits the codec's transform without gradients, for a model with no learned one.

Each head is held to the same relative error in its output. An error in a key moves that by what it
adds to the attention's score, and an error in a value by its share of the values' spread.
"""

import torch
from torch import Tensor

from prefetch_rag.model.kv_layout import own_part
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.calibration.quick_fit import QuickFit
from prefetch_rag.reuse.calibration.transform_fit import Spread, TransformFit
from prefetch_rag.reuse.preamble import FIXED_DAY, Preamble
from prefetch_rag.samples.topics import foreign_topics, sample_topics
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import TensorFile

PASSAGES = 12
BITS, COARSE_BITS = 3.5, 2
# Of the question and the reply, the last so many tokens' queries are kept.
QUERIES = 32
# A key may stand this far before the query that reads it.
DISTANCES = (3, 29, 110, 290, 530, 910, 1700)


def quick_transform(model: LoadedModel, quick_fit: QuickFit) -> Steps[TensorFile]:
    preamble, spread = Preamble(model.runtime, model.encoder), Spread()
    queries = torch.zeros(())
    topics = [*sample_topics()[: PASSAGES - 2], *foreign_topics()[:2]]
    for topic in topics:
        ids = model.encoder.encode_text(passage := topic["passages"][0].strip())[0]
        (kv,) = yield from preamble.prefill_chunks([ids[: preamble.max_chunk_tokens]])
        spread.add(quick_fit.fold(kv))
        # The reply copies, as answers do.
        chat = [Message("user", f"{passage[:200]}\n\n{topic['questions'][0]}")]
        asked = model.encoder.encode(chat, FIXED_DAY).ids + ids[: QUERIES // 2]
        queries = queries + (yield from _query_moments(model, asked[-preamble.max_chunk_tokens :]))
    width = queries.shape[-1]
    variance = spread.covariance[:, 1].diagonal(dim1=-2, dim2=-1).sum(-1).clamp_min(1e-12)
    values = torch.eye(width) / variance[..., None, None]
    fit = TransformFit(spread, torch.stack([queries / len(topics), values], dim=1))
    return fit.transform("fitted", fit.step_for(BITS), fit.step_for(COARSE_BITS))


def _query_moments(model: LoadedModel, ids: list[int]) -> Steps[Tensor]:
    """Return the queries' moments as unrotated keys meet them: `[layers, heads, width, width]`."""
    runtime, count = model.runtime, min(QUERIES, len(ids))
    assert runtime.rotation
    shapes = runtime.backend.kv_shapes
    with runtime.tuned_sequence() as sequence:
        yield from sequence.compute(ids, range(len(ids)), keep=count)
        own = sequence.queries()
        layers, _, heads, _, width = sequence.read(0, 0).shape
    rows = max(len(each) // shape[0] for each, shape in zip(own, shapes, strict=True))
    stacked = torch.zeros(layers, heads, rows * own[0].shape[1], width, device=runtime.device)
    for whole, each, (its_heads, its_width) in zip(stacked, own, shapes, strict=True):
        part = each.reshape(its_heads, -1, its_width) / its_width**0.5
        own_part(whole, its_heads, its_width)[:, : part.shape[1]] = part
    distances = torch.tensor(DISTANCES)[torch.arange(stacked.shape[2]) % len(DISTANCES)]
    runtime.rotation.rotate_(stacked, *runtime.rotation.tables(distances - len(ids)))
    return (stacked.mT @ stacked / stacked.shape[2]).cpu().double()
