"""Model families and position schemes, each against plain transformers."""

import pytest
import torch

from prefetch_rag.model import probe, runtime
from prefetch_rag.model.attention import KERNELS
from prefetch_rag.model.linears import BACKENDS
from tests.helpers import ask, rag_prompt
from tests.tiny import A, B, C, chat_ids, stock_text, tiny_model, tiny_tokenizer

PROMPT = rag_prompt(B, A)
LENGTH = len(chat_ids(tiny_tokenizer(), PROMPT))
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0, **settings}}


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 512}
MOVABLE = {
    "llama": ("llama", {}),
    "llama3 scaling": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "linear scaling": ("llama", rope("linear", factor=4.0)),
    "yarn": ("llama", rope("yarn", **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 2.0, **MIXED}),
    "gemma3": ("gemma3_text", {"head_dim": 16, **MIXED}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {}),
    "gpt-oss": ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, **MIXED}),
}


def reference(family, overrides):
    model = tiny_model(family, **overrides)
    model.set_attn_implementation("eager")  # the only one that applies soft caps and sinks
    return model


@pytest.mark.parametrize(("family", "overrides"), MOVABLE.values(), ids=MOVABLE)
def test_a_family_answers_as_generate_does_and_its_keys_move(make_llm, family, overrides):
    model = reference(family, overrides)
    text, report = ask(make_llm(model), PROMPT)
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    assert report.notes == []

    llm = make_llm(model, repair_share=0, max_new_tokens=1)

    def first_layer_after(prompt):
        report = ask(llm, prompt)[1]
        with llm._engine.runtime.tuned_sequence() as last_used:
            return last_used.kv[0, :, :, :LENGTH].clone(), report

    expected, _ = first_layer_after(PROMPT)
    llm.prebuild([A, B])
    llm.forget([])  # drops the remembered prompt
    actual, report = first_layer_after(PROMPT)
    assert not report.exact
    torch.testing.assert_close(actual, expected, rtol=0, atol=float(expected.abs().max()) / 100)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_model_whose_keys_cannot_move_answers_right_and_says_why(make_llm, family):
    model = tiny_model(family, num_key_value_heads=None)
    llm = make_llm(model)
    assert "cannot be moved" in llm.prebuild([A]).skipped.popitem()[1]
    assert llm.invoke(PROMPT).text == stock_text(model, tiny_tokenizer(), PROMPT, 12)


def test_a_hybrid_takes_the_plain_path_and_says_why(make_llm):
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    text, report = ask(make_llm(model), PROMPT)
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    assert "plain path, because it has conv layers" in report.notes[0]


@pytest.mark.parametrize("switch", [LENGTH - 20, LENGTH + 5], ids=["prompt", "answer"])
def test_longrope_past_its_original_length_scores_the_whole_text_anew(make_llm, switch):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    scaling = rope("longrope", factor=4.0, original_max_position_embeddings=switch, **factors)
    model, tokenizer = tiny_model(**scaling), tiny_tokenizer()
    ids = chat_ids(tokenizer, PROMPT)
    with torch.no_grad():
        for _ in range(12):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    llm = make_llm(model)
    text, report = ask(llm, PROMPT)
    assert text == tokenizer.decode(ids[LENGTH:]).rstrip("\ufffd")
    assert "plain path" in report.notes[0]
    assert llm.invoke(C).text == stock_text(model, tokenizer, C, 12)


@pytest.mark.parametrize("switch", [LENGTH - 20, LENGTH + 5], ids=["prompt", "answer"])
def test_dynamic_ntk_follows_generate_and_leaves_the_next_request_alone(make_llm, switch):
    def fresh():
        return tiny_model(max_position_embeddings=switch, **rope("dynamic", factor=4.0))

    llm = make_llm(fresh())
    for prompt in (PROMPT, C):
        assert llm.invoke(prompt).text == stock_text(fresh(), tiny_tokenizer(), prompt, 12)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_answers_as_generate_does(make_llm, monkeypatch, tmp_path, backend, kernel):
    model = tiny_model(attention_bias=True).bfloat16().float()
    try:
        BACKENDS[backend](model.lm_head)
    except (RuntimeError, AttributeError):
        pytest.skip(f"this build of torch has no {backend}")
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path))
    chosen = probe.Arithmetic(dtype="float32", backend=backend, attention=kernel)
    monkeypatch.setattr(runtime, "choose_arithmetic", lambda *_: chosen)
    text, report = ask(make_llm(model), PROMPT)
    assert (text, report.notes) == (stock_text(model, tiny_tokenizer(), PROMPT, 12), [])


def test_the_probe_skips_a_back_end_that_is_gone_and_is_remembered(make_llm, monkeypatch, tmp_path):
    tried = []

    def gone(linear):
        tried.append(linear)
        raise AttributeError("no such operator")

    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path))
    monkeypatch.setitem(BACKENDS, "onednn", gone)
    first = make_llm()
    assert (first._engine.runtime.arithmetic.backend, len(tried)) == ("torch", 1)
    assert make_llm()._engine.runtime is not first._engine.runtime
    assert len(tried) == 1
