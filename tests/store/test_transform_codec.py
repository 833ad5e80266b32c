"""The transform codec, and the life of its transform in a store."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag.reuse.calibration.transform_fit import Spread, TransformFit
from prefetch_rag.store import remote_store
from prefetch_rag.store.codecs import CODECS
from prefetch_rag.store.codecs.transform import MIN_VARIANCE, for_encoding
from prefetch_rag.store.tensor_file import MissError, read_metadata
from tests.helpers import ask, documents, entries, hits, rag_prompt, retriever_of
from tests.tiny import A, B

CODEC, WIDTH = CODECS["transform"], 8
MIXING = torch.randn(2, 2, 3, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
EVEN = torch.eye(WIDTH).expand_as(MIXING)


def sample(tokens, seed=0):
    noise = torch.randn(2, 2, 3, tokens, WIDTH, generator=torch.Generator().manual_seed(seed))
    return noise @ MIXING + 5


def fitted(metric, bits):
    (spread := Spread()).add(sample(2000))
    fit = TransformFit(spread, metric)
    return for_encoding(fit.transform("fitted", fit.step_for(bits), fit.step_for(bits / 2)))


def round_trip(kv, transform):
    stored = CODEC.encode(kv, transform)
    return CODEC.decode(CODEC.unpack(stored, transform), slice(None)), stored


TRANSFORM = fitted(EVEN, bits=3)


@settings(max_examples=40)
@given(st.integers(1, 70), st.sampled_from([0, 1e-4, 1, 30, 3000]), st.floats(-1e4, 1e4))
def test_kv_of_any_range_comes_back_within_its_step(tokens, scale, offset):
    kv = sample(tokens, tokens) * scale + offset
    decoded, stored = round_trip(kv, TRANSFORM)
    unpacked, step = CODEC.unpack(stored, TRANSFORM), float(stored["step"])
    errors = (TRANSFORM.tensors["analysis"] @ (decoded - kv).mT).square().mean(-1).sqrt()
    allowed = torch.where(unpacked["steps"] > 0, unpacked["steps"] / 2, step * MIN_VARIANCE**0.5)
    assert (errors <= 1.01 * allowed + 1e-5 * kv.abs().max()).all()
    part = CODEC.decode({name: it[1:] for name, it in unpacked.items()}, slice(tokens // 2, None))
    torch.testing.assert_close(part, decoded[1:, :, :, tokens // 2 :], rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("bits", [2, 4])
def test_it_takes_about_the_bits_that_it_was_fitted_for(bits):
    kv = sample(4000, seed=1)
    size = sum(each.nbytes for each in round_trip(kv, fitted(EVEN, bits))[1].values())
    assert 8 * size / kv.numel() == pytest.approx(bits, abs=0.45)


def test_bits_go_where_an_error_costs_most():
    metric = EVEN.clone()
    metric[1, 0, 2] *= 16
    kv = sample(500, seed=1)
    errors = (round_trip(kv, fitted(metric, bits=3))[0] - kv).square().mean((3, 4))
    assert errors[1, 0, 2] / errors.median() == pytest.approx(1 / 16, rel=0.3)


@pytest.mark.parametrize("name", ["codes", "sides"])
def test_codes_that_do_not_fit_are_a_miss(name):
    stored, other = (CODEC.encode(sample(tokens), TRANSFORM) for tokens in (20, 21))
    for wrong in (stored[name][:-3], stored[name].flip(0), other["codes"]):
        with pytest.raises(MissError):
            CODEC.unpack(stored | {name: wrong}, TRANSFORM)


def test_the_default_keeps_older_entries_and_a_named_codec_rewrites_them(make_llm, store):
    def codecs():
        return sorted(read_metadata(each)["codec"] for each in entries(store))

    make_llm(codec="int8").prebuild([A])
    assert make_llm().prebuild([A, B]).built == 1
    assert codecs() == ["int8", "transform"]
    assert make_llm(codec="smallest").prebuild([A, B]).built == 2
    assert codecs() == ["smallest"] * 2


@pytest.mark.parametrize("harm", ["deleted", "cut"])
def test_a_lost_transform_is_a_reported_miss_and_a_build_restores_it(make_llm, store, cli, harm):
    make_llm().prebuild(documents(a=A))
    (path,) = store.rglob("transforms/*")
    path.unlink() if harm == "deleted" else path.write_bytes(path.read_bytes()[:-9])
    (chunk,) = ask(make_llm(), rag_prompt(A))[1].chunks
    assert (chunk.hit, "transform" in chunk.reason) == (False, True)
    status, printed, _ = cli("store", store, "--verify")
    assert (status, "need this transform" in printed) == (1, True)
    assert make_llm().prebuild(documents(a=A)).already_stored == 1
    assert hits(ask(make_llm(), rag_prompt(A))[1]) == [("a", True)]


def test_another_machine_gets_the_transform_with_the_entry(make_llm, tmp_path, monkeypatch):
    def machine(name):
        monkeypatch.setattr(remote_store, "cache_of", lambda _: tmp_path / name)
        return make_llm(store=f"file://{tmp_path}/shared")

    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A)))
    reader = machine("reader").with_retriever(retriever)  # it has listed an empty store
    machine("writer").prebuild(documents(a=A))
    retriever.invoke("What was the total?")
    assert hits(ask(reader, rag_prompt(A))[1]) == [("a", True)]
