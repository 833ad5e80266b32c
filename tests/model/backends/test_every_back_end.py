"""Every back end of a CPU, codec and repair policy."""

from typing import get_args

import pytest
import torch

from benchmarks.divergence import kl
from prefetch_rag.config import CodecName
from prefetch_rag.engine.components import REPAIR_POLICIES
from prefetch_rag.model.backends.selection import BACKENDS
from prefetch_rag.store.codecs import CODECS
from tests.helpers import ask, documents, hits, rag_prompt
from tests.model.backends.test_kernels import bf16_model, error, in_fp32, needs_kernels
from tests.seams import first_layer, unprobed
from tests.tiny import A, B, C, chat_ids, tiny_model, tiny_tokenizer

PROMPT = rag_prompt(A, B, C)
IDS = chat_ids(tiny_tokenizer(), PROMPT)


@torch.no_grad()
def stock(model, ids):
    return model(torch.tensor([ids]))


@needs_kernels
@pytest.mark.parametrize("backend", BACKENDS[1:], ids=lambda each: each.__name__)
def test_a_back_end_scores_as_stock_and_loads_stored_kv(
    make_llm, components, backend, picked, scores
):
    components.backends = [unprobed(backend)]
    model = bf16_model()
    assert ask(make_llm(model, dtype=None), PROMPT)[1].notes == []
    expected = stock(in_fp32(model), IDS + picked[:-1]).logits[0, len(IDS) - 1 :]
    assert error(torch.stack(scores), expected) < 0.05

    scores.clear()
    llm = make_llm(model, dtype=None, repair_share=0.9, max_new_tokens=1)
    llm.prebuild([A, B, C])
    assert not ask(llm, PROMPT)[1].exact
    assert error(scores[0], expected[0]) < 0.2


def test_the_settings_offer_every_codec():
    assert set(get_args(CodecName)) == {"auto", *CODECS}


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_brings_back_stocks_kv(make_llm, steps, codec):
    model = tiny_model()
    make_llm(model, codec=codec).prebuild(documents(a=A, b=B, c=C))
    report = ask(make_llm(model, repair_share=0, max_new_tokens=1), PROMPT)[1]
    assert hits(report) == [("a", True), ("b", True), ("c", True)]
    layer = stock(model, IDS).cache.layers[0]  # it does not depend on the context
    allowed = {"transform": 0.2, "smallest": 0.5}.get(codec, 0.1)  # random KV has no redundancy
    assert error(first_layer(steps, len(IDS)), torch.cat([layer.keys, layer.values])) < allowed


@pytest.mark.parametrize("policy", REPAIR_POLICIES, ids=lambda each: each.__name__)
def test_a_repair_policy_spends_its_share_and_gains_by_it(make_llm, components, scores, policy):
    components.repair_policy, model, shares = policy, tiny_model(), (0, 0.5, 1)
    make_llm(model).prebuild([A, B, C])
    for share in shares:
        report = ask(make_llm(model, repair_share=share, max_new_tokens=1), PROMPT)[1]
        stored = report.repaired_tokens + report.reused_tokens
        assert report.repaired_tokens / stored == pytest.approx(share, abs=0.01)
    none, half, whole = (kl(stock(model, IDS).logits[0, -1], each) for each in scores)
    assert none > half > 1e-5 > whole
