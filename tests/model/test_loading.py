"""Models as people load them: multimodal, hybrid, quantised and offloaded."""

import copy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchRagError
from prefetch_rag.model.copying import copy_modules
from prefetch_rag.model.fingerprint import fingerprint
from prefetch_rag.model.loading import parse_device
from tests.helpers import ask, documents, faults, hits, rag_prompt, retriever_of
from tests.model.backends.test_kernels import error, needs_kernels
from tests.model.test_families import MOVABLE, PROMPT
from tests.tiny import A, B, C, chat_ids, stock_ids, stock_text, tiny_model, tiny_tokenizer

VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LINEAR = {f"linear_{it}": 16 for it in ("key_head_dim", "value_head_dim")}
LINEAR |= {f"linear_num_{it}_heads": 2 for it in ("key", "value")}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "num_local_experts": 0}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        **LINEAR,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 64,
        **MAMBA,
    },
}


@pytest.mark.parametrize(
    ("kind", "text"), [("gemma3", "gemma3"), ("gemma4", "gemma4"), ("mistral3", "mistral")]
)
def test_a_multimodal_checkpoint_loads_by_name_and_reuses_chunks(make_llm, tmp_path, kind, text):
    family, overrides = MOVABLE[text]
    vision = {"gemma4": None, "gemma3": VISION, "mistral3": VISION | {"head_dim": 16}}[kind]
    inner = tiny_model(family, **overrides).config
    config = AutoConfig.for_model(
        kind, text_config=inner, vision_config=vision, tie_word_embeddings=False
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder := tmp_path / "model")
    llm = make_llm(str(folder))
    text, report = ask(llm, PROMPT)
    assert (text, report.notes) == (stock_text(model, tiny_tokenizer(), PROMPT, 12), [])
    llm.prebuild(documents(c=C))
    assert hits(ask(llm, rag_prompt(C))[1]) == [("c", True)]


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_goes_on_from_its_kept_states_as_stock_does(make_llm, family):
    model, tokenizer = tiny_model(family, **HYBRIDS[family]), tiny_tokenizer()
    llm = make_llm(model)

    def turn(*messages):
        chat = [{"role": role, "content": text} for role, text in messages]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        text, report = ask(llm, chat)
        assert text == tokenizer.decode(stock_ids(model, ids, 12), True).rstrip("\ufffd")
        assert report.exact and "plain path, because it has" in report.notes[0]
        return text, report

    reply, first = turn(("system", A), ("user", PROMPT))
    second = turn(("system", A), ("user", PROMPT), ("assistant", reply), ("user", "Why?"))[1]
    assert second.reused_tokens >= first.prompt_tokens - 1
    other = turn(("system", A), ("user", "Who?"))[1]
    assert other.prompt_tokens - other.reused_tokens < 8
    llm.forget([])
    assert turn(("system", A), ("user", "Who?"))[1].reused_tokens == 0


@needs_kernels
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_gets_the_kernels_linears_and_stays_as_it_was(make_llm, scores, family):
    model = tiny_model(family, initializer_range=0.05, **HYBRIDS[family]).bfloat16()
    ids = torch.tensor([chat_ids(tiny_tokenizer(), PROMPT)])
    with torch.no_grad():
        expected = copy.deepcopy(model).float()(ids).logits[0, -1]
    llm = make_llm(model, dtype=None, max_new_tokens=2)
    ask(llm, PROMPT)
    assert "compiled linears" in llm._engine.backend_description
    assert error(scores[0], expected) < 0.03
    assert (type(model.lm_head), model.dtype) == (torch.nn.Linear, torch.bfloat16)


def test_a_quantised_checkpoint_is_loaded_on_its_device_and_never_moved(
    make_llm, tiny_folder, tmp_path, monkeypatch
):
    config = BitsAndBytesConfig(load_in_8bit=True)
    load = AutoModelForCausalLM.from_pretrained
    load(tiny_folder, quantization_config=config, device_map="cpu").save_pretrained(tmp_path / "8")
    places = []

    def noting(*names, **options):
        places.append(options["device_map"])
        return load(*names, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", noting)
    assert ask(make_llm(tmp_path / "8", dtype=None, max_new_tokens=2), "Why?")[1].notes == []
    assert places == [{"": torch.device("cpu")}]


def test_on_a_mac_a_named_model_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    assert parse_device(None, "a/name") == torch.device("cpu")


def test_a_hybrid_keeps_its_state_behind_each_chunk(make_llm):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A, b=B, c=C)))
    model = tiny_model("lfm2", **HYBRIDS["lfm2"])
    llm = make_llm(model, retriever=retriever, prefetch={"mode": "off"})
    retriever.invoke("all")
    ask(llm, rag_prompt(A, B))
    text, report = ask(llm, rag_prompt(A, C))
    assert text == stock_text(model, tiny_tokenizer(), rag_prompt(A, C), 12)
    assert hits(report) == [("a", True), ("c", False)]


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrids_saved_states_outlive_its_llm_until_they_are_forgotten(make_llm, store, family):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A, b=B, c=C)))
    model = tiny_model(family, **HYBRIDS[family])

    def afresh(*chunks):
        llm = make_llm(model, retriever=retriever, reuse="exact", prefetch={"mode": "off"})
        text, report = ask(llm, rag_prompt(*chunks))
        assert text == stock_text(model, tiny_tokenizer(), rag_prompt(*chunks), 12)
        return llm, report

    retriever.invoke("all")
    assert afresh(A, B)[1].reused_tokens == 0
    assert hits(afresh(A, C)[1]) == [("a", True), ("c", False)]
    for path in store.rglob("prefixes/*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert "a saved prefix was not used: its file is damaged" in afresh(A, B)[1].notes
    llm, report = afresh(A, B)
    assert hits(report) == [("a", True), ("b", True)]
    llm.forget(ids=["b"])
    afresh(A, B)
    saved = [path.read_bytes() for path in store.rglob("prefixes/*/*")]
    assert any(A[:30].encode() in each for each in saved)
    assert not any(B[:30].encode() in each for each in saved)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_bitsandbytes_model_answers_as_stock_and_stays_whole(make_llm, tmp_path, bits):
    # On a CPU with bf16, bitsandbytes needs widths that are multiples of its block.
    tiny_model(intermediate_size=128).save_pretrained(folder := tmp_path / "model")

    def load():
        config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        return AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )

    model, expected = load(), stock_text(load(), tiny_tokenizer(), "Why?", 6)
    llm = make_llm(model, dtype=None, max_new_tokens=6)
    text, report = ask(llm, "Why?")
    assert (text, report.notes) == (expected, [])
    assert stock_text(model, tiny_tokenizer(), "Why?", 6) == expected
    assert ask(make_llm(model, dtype=None, max_new_tokens=6), "Why?")[0] == expected


def test_weights_that_a_quantiser_keeps_in_buffers_are_shared():
    model = tiny_model()
    model.lm_head.register_buffer("qweight", torch.ones(9, dtype=torch.int32))
    assert copy_modules(model, model.device, model.dtype).lm_head.qweight is model.lm_head.qweight


@pytest.mark.parametrize("part", ["model.embed_tokens", "model.layers.1", "lm_head"])
def test_offloaded_weights_run_and_name_the_model(make_llm, tmp_path, part):
    def offloaded(model, name):
        model.save_pretrained(folder := tmp_path / name)
        parts = ("embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb")
        places = dict.fromkeys(["lm_head", *(f"model.{it}" for it in parts)], "cpu") | {
            part: "disk"
        }
        return AutoModelForCausalLM.from_pretrained(
            folder, device_map=places, offload_folder=folder / "off"
        )

    model = tiny_model()
    other = copy.deepcopy(model)
    next(other.get_submodule(part).parameters()).data += 1
    first, second = offloaded(model, "first"), offloaded(other, "second")
    assert any(weight.is_meta for weight in first.parameters())
    assert (
        fingerprint(second)
        != fingerprint(first)
        == fingerprint(AutoModelForCausalLM.from_pretrained(tmp_path / "first"))
    )

    llm = make_llm(first, dtype=None)
    assert llm.invoke(PROMPT).text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    llm.prebuild(documents(c=C))
    report = ask(llm, rag_prompt(C))[1]
    assert (hits(report), faults(report)) == ([("c", True)], [])
    with pytest.raises(PrefetchRagError, match="runs only as it was loaded"):
        make_llm(first, dtype="bfloat16")


def test_a_checkpoint_that_is_saved_again_gets_another_name(make_llm, tmp_path):
    names = []
    for seed in (0, 0, 1):
        tiny_model(seed=seed).save_pretrained(tmp_path / "model")
        names += [make_llm(str(tmp_path / "model"))._engine.fingerprint for _ in range(2)]
    assert [names.count(each) for each in dict.fromkeys(names)] == [4, 2]
