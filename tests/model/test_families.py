"""Model families and position schemes, each against plain transformers."""

import pytest
import torch

from benchmarks.divergence import divergence
from prefetch_rag.model.attention import KERNELS
from prefetch_rag.model.backends import probe
from prefetch_rag.model.backends.linears import LINEARS
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.model.text.chat import Message
from tests.helpers import ask, documents, hits, rag_prompt, retriever_of
from tests.seams import first_layer, runtime_of
from tests.tiny import (
    A,
    B,
    C,
    chat_ids,
    ids_of,
    stock_ids,
    stock_text,
    tiny_model,
    tiny_tokenizer,
    with_adapter,
)

PROMPT = rag_prompt(B, A)
LENGTH = len(chat_ids(tiny_tokenizer(), PROMPT))
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0, **settings}}


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = rope("longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8, **ORIGINAL)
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
    "gemma4": (
        "gemma4_text",
        {
            "head_dim": 16,
            "global_head_dim": 32,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": 1500,
            "hidden_size_per_layer_input": 8,
            **MIXED | {"layer_types": 2 * MIXED["layer_types"]},
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "phi": ("phi", {}),
    "phi3 with longrope": ("phi3", {"original_max_position_embeddings": 512, **LONGROPE}),
    "peft": ("llama", {}),
    "gpt-oss": ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, **MIXED}),
}


FIXED = {name: (name, {"num_key_value_heads": None}) for name in ("gpt2", "opt")}


def reference(name):
    family, overrides = (MOVABLE | FIXED)[name]
    model = tiny_model(family, **overrides)
    model.set_attn_implementation("eager")  # the only one that applies soft caps and sinks
    return with_adapter(model) if name == "peft" else model


@pytest.mark.parametrize("name", MOVABLE | FIXED)
def test_a_family_gives_stocks_tokens_and_scores(make_llm, name):
    model = reference(name)
    expected = stock_text(model, tiny_tokenizer(), PROMPT, 12)
    for reuse, is_from_disk in (("off", False), ("exact", False), ("exact", True)):
        text, report = ask(make_llm(model, reuse=reuse), PROMPT)
        assert (text, report.notes, report.reused_tokens > 0) == (expected, [], is_from_disk)

    llm = make_llm(model, repair_share=1)
    llm.prebuild([A, B])
    with torch.no_grad():
        scores = model(torch.tensor([chat_ids(tiny_tokenizer(), PROMPT)])).logits[0, -1:]
    assert divergence(llm._engine, [Message("user", PROMPT)], "", scores) < 1e-5


@pytest.mark.parametrize("name", MOVABLE)
def test_a_family_joins_a_stored_chunk_mid_answer(make_llm, name):
    model, tokenizer = reference(name), tiny_tokenizer()
    config = {"entropy_threshold": 0, "max_retrievals": 1}
    retriever = retriever_of(lambda _: documents(a=A))
    llm = make_llm(model, retriever=retriever, prefetch=config, repair_share=1, max_new_tokens=6)
    llm.prebuild(documents(a=A, b=B))
    text, report = ask(llm, rag_prompt(B))
    first = stock_ids(model, chat_ids(tokenizer, rag_prompt(B)), 1)
    rest = stock_ids(model, chat_ids(tokenizer, PROMPT) + first, 5)
    assert text == tokenizer.decode(first + rest).rstrip("\ufffd")
    assert hits(report) == [("b", True), ("a", True)]


@pytest.mark.parametrize("name", MOVABLE)
def test_a_familys_keys_move_to_new_positions(make_llm, steps, name):
    model = reference(name)
    llm = make_llm(model, repair_share=0, max_new_tokens=1, codec="int8")

    def first_layer_after(prompt):
        report = ask(llm, prompt)[1]
        return first_layer(steps, LENGTH), report

    expected, _ = first_layer_after(PROMPT)
    llm.prebuild([A, B])
    llm.forget([])  # drops the remembered prompt
    actual, report = first_layer_after(PROMPT)
    assert not report.exact
    torch.testing.assert_close(actual, expected, rtol=0, atol=float(expected.abs().max()) / 100)


@pytest.mark.parametrize("name", [name for name in MOVABLE | FIXED if name != "gemma4"])
def test_a_familys_inner_signals_are_stocks(make_llm, name):
    model, ids = reference(name), ids_of(A)
    runtime, at = runtime_of(make_llm(model)), len(ids) - 3
    with torch.no_grad(), runtime.tuned_sequence() as sequence:
        runtime.worker.run(sequence.compute(ids, range(len(ids)), keep=4))
        actual = sequence.inner_state(at)
        options = {"output_attentions": True, "output_hidden_states": True, "use_cache": True}
        stock = model(torch.tensor([ids[: at + 1]]), **options)
    # Of two layers, the band is the first.
    weights, values = stock.attentions[0][0, :, -1], stock.cache.layers[0].values[0, :, -1]
    first_seen = int((weights[0] > 0).nonzero()[0])
    attention = [
        torch.special.entr(weights).sum(-1),
        weights.amax(-1),
        weights[:, first_seen],
        weights[:, -16:].sum(-1),
    ]
    expected = [stock.hidden_states[1][0, -1], *2 * [values.flatten()], *2 * attention]
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", FIXED)
def test_a_model_whose_keys_cannot_move_answers_right_and_says_why(make_llm, name):
    model = reference(name)
    llm = make_llm(model)
    assert "cannot be moved" in llm.prebuild([A]).skipped.popitem()[1]
    assert llm.invoke(PROMPT).text == stock_text(model, tiny_tokenizer(), PROMPT, 12)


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
@pytest.mark.parametrize("backend", LINEARS)
def test_every_kind_of_linear_answers_as_generate_does(make_llm, components, backend, kernel):
    model = tiny_model(attention_bias=True).bfloat16().float()
    try:
        LINEARS[backend](model.lm_head)
    except (RuntimeError, AttributeError):
        pytest.skip(f"this build of torch has no {backend}")

    class Fixed(ModuleBackend):
        @classmethod
        def configure(cls, request):
            return probe.ComputeConfig(dtype="float32", backend=backend, attention=kernel)

    components.backends = [Fixed]
    text, report = ask(make_llm(model), PROMPT)
    assert (text, report.notes) == (stock_text(model, tiny_tokenizer(), PROMPT, 12), [])


def test_the_probe_skips_a_back_end_that_is_gone_and_is_remembered(make_llm, monkeypatch, tmp_path):
    tried = []

    def gone(linear):
        tried.append(linear)
        raise AttributeError("no such operator")

    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path))
    monkeypatch.setitem(LINEARS, "onednn", gone)
    first = make_llm()
    assert ("torch linears" in first._engine.backend_description, len(tried)) == (True, 1)
    assert runtime_of(make_llm()) is not runtime_of(first)
    assert len(tried) == 1


def test_one_disturbed_timing_does_not_decide_the_probe():
    timings = {"fast": iter([1.4, 1.0, 1.0, 1.0]), "slow": iter([1.3] * 4), "hopeless": iter([9])}
    assert probe.cheapest(list(timings), lambda name: next(timings[name])) == "fast"
