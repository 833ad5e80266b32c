"""GGUF files against the models that they were written from, and files that are damaged."""

import copy
import hashlib
import random
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch

from benchmarks.peers.gguf_writing import Type, as_type, write_gguf
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag import PrefetchRagError
from prefetch_rag.model.backends.compiled.binding import Matrix
from prefetch_rag.model.backends.compiled.panels import BLOCKS, panel_bytes, repack
from prefetch_rag.model.gguf_files.checkpoint import load_gguf
from prefetch_rag.model.gguf_files.weights import BLOCK_FORMATS
from prefetch_rag.model.loading import load_stock
from prefetch_rag.model.sequence import TunedSequence
from tests.helpers import ask, hits
from tests.model.backends.test_kernels import (  # noqa: F401
    MULTIPLIERS,
    PROMPT,
    SIZES,
    TOKENS,
    error,
    every_kernels,
    kernels_win,
    needs_kernels,
)
from tests.model.test_families import ORIGINAL, rope
from tests.seams import built_from, runtime_of
from tests.tiny import END, TEMPLATE, A, B, chat_ids, scripted_model, tiny_model, tiny_tokenizer

pytestmark = needs_kernels

LLAMA_3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
FACTORS = {"short_factor": [1.5] * 12, "long_factor": [3.0] * 12, "attention_factor": 1.2}
LONG = {"original_max_position_embeddings": 512}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "llama 3": ("llama", LLAMA_3),
    "qwen2": ("qwen2", rope("yarn", factor=4.0, **LONG)),
    "qwen3": ("qwen3", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", MULTIPLIERS),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window": 40, "query_pre_attn_scalar": 32},
    ),
    "phi3": ("phi3", LONG | rope("longrope", partial_rotary_factor=0.75, **FACTORS, **LONG)),
}


@pytest.fixture
def make_llm(store, components):
    """Make an LLM with the file's own tokenizer and precision."""
    options = {"store": store, "max_new_tokens": 4, "build_misses": False, "repair_share": 0.15}
    kind = built_from(components, PredictivePrefetchLLM)
    return lambda model, **more: kind(model=model, **options | more)


def model_of(name="llama 3", **more):
    family, overrides = FAMILIES[name]
    model = tiny_model(family, **SIZES | {"hidden_size": 128} | copy.deepcopy(overrides) | more)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def write(path, model=None, encode=as_type(Type.Q8_0), template=TEMPLATE, split="gpt-2"):  # noqa: B008
    return write_gguf(path, model or model_of(), tiny_tokenizer(template), split, encode)


@torch.inference_mode()
def scores_of(llm):
    sequence = TunedSequence(runtime_of(llm).backend)
    return sequence.step(TOKENS, list(range(len(TOKENS))), len(TOKENS))


@pytest.mark.parametrize("rows", [1, 7, 30])
@pytest.mark.parametrize("kind", BLOCK_FORMATS, ids=lambda each: each.name)
def test_a_product_is_that_of_the_files_own_numbers(every_kernels, kind, rows):  # noqa: F811
    """Whole numbers with a peak of 127 are not rounded, so only fp32's own error remains."""
    format, seeded = BLOCK_FORMATS[kind], np.random.default_rng(rows)
    block = BLOCKS[format]
    blocks = seeded.integers(256, size=(45, 768 // block.inputs, block.size), dtype=np.uint8)
    scales = blocks[..., block.scales].view(np.float16)
    scales[...] = seeded.normal(size=scales.shape)
    blocks[0, :, block.words] = 0x7F if kind == Type.Q8_0 else 0xFF
    values = torch.from_numpy(seeded.integers(-127, 128, size=(rows, 768))).float()
    values[:, ::32], values[0] = -127, 127
    panels = torch.empty(panel_bytes(45, 768, format), dtype=torch.uint8)
    assert repack(blocks.reshape(45, -1), format, panels)
    matrix = Matrix(weights=panels, outputs=45, inputs=768, format=format)
    expected = values @ torch.from_numpy(gguf.dequantize(blocks.reshape(45, -1), kind)).T
    assert error(actual := every_kernels.multiply(matrix, values), expected) < 1e-5
    assert torch.equal(every_kernels.multiply(matrix, values[-1:]), actual[-1:])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_gives_the_scores_of_the_model_that_it_was_written_from(make_llm, tmp_path, name):
    path = write(tmp_path / "model.gguf", model := model_of(name))
    expected = model(torch.tensor([TOKENS])).logits[0]
    llm = make_llm(path)
    assert llm._engine.backend_description.startswith("Q8_0, compiled kernels")
    assert error(scores_of(llm), expected) < 0.06
    write(path := tmp_path / "whole.gguf", model, as_type(Type.F32))
    assert (
        error(load_stock(path, torch.float32).model(torch.tensor([TOKENS])).logits[0], expected)
        < 1e-4
    )


def test_an_ollama_blob_answers_from_stored_chunks_with_its_own_template(make_llm, tmp_path):
    whole = write(tmp_path / "model.gguf", encode=as_type(Type.Q4_0)).read_bytes()
    (blob := tmp_path / f"sha256-{hashlib.sha256(whole).hexdigest()}").write_bytes(whole)
    llm = make_llm(str(blob))
    llm.prebuild([A, B])
    report = ask(llm, PROMPT)[1]
    assert (report.notes, [hit for _, hit in hits(report)]) == ([], [True, True])
    assert report.prompt_tokens == len(chat_ids(tiny_tokenizer(), PROMPT))
    assert runtime_of(make_llm(tmp_path, gguf_file="model.gguf")) is runtime_of(llm)
    blob.write_bytes(whole[:-50] + bytes(50))
    with pytest.raises(PrefetchRagError, match=r"damaged.*checksum"):
        make_llm(blob)


def test_the_usual_end_of_a_turn_ends_the_answer(make_llm, tmp_path):
    llm = make_llm(write(tmp_path / "m.gguf", scripted_model([700, END, 701])))
    assert ask(llm, "Why?")[0] == tiny_tokenizer().decode([700])


def test_other_types_are_widened_with_a_note_and_the_rest_are_not(make_llm, tmp_path):
    def mixed(name, values):
        return as_type(Type.Q5_1 if "attn_v" in name else Type.Q8_0)(name, values)

    llm = make_llm(path := write(tmp_path / "m.gguf", encode=mixed))
    assert llm._engine.backend_description.startswith("FP16+Q8_0, compiled kernels")
    assert "Q5_1 were widened" in ask(llm, "Why?")[1].notes[0]
    assert error(scores_of(llm), scores_of(make_llm(path, dtype="float32"))) < 0.04


def test_another_architecture_loads_through_transformers_with_a_note(make_llm, tmp_path):
    model = tiny_model("gemma2", head_dim=32, query_pre_attn_scalar=256, tie_word_embeddings=True)
    llm = make_llm(write(tmp_path / "m.gguf", model))
    assert "architecture, gemma2" in ask(llm, "Why?")[1].notes[0]
    assert error(scores_of(llm), model(torch.tensor([TOKENS])).logits[0]) < 0.1


def test_a_tokenizer_that_may_be_wrong_is_noted_unless_one_is_given(make_llm, tmp_path):
    path = write(tmp_path / "m.gguf", template=None, split="new")
    notes = ask(make_llm(path), "Why?")[1].notes
    assert ("unknown way (new)" in notes[0], "no chat template" in notes[1]) == (True, True)
    assert not ask(make_llm(path, tokenizer=tiny_tokenizer()), "Why?")[1].notes


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "does not begin"),
        (lambda whole: b"<html>" + whole, "does not begin"),
        (lambda whole: whole[:10], "cut short"),
        (lambda whole: whole[:5000], "cut short"),
        (lambda whole: whole[:-3400], "cut short"),
        (lambda whole: whole[:-3400] + b"\xff" * 3400, "not numbers"),
        (lambda whole: whole.replace(b"1.ffn_up", b"1.ffn_xx"), "no blk.1.ffn_up"),
        (lambda whole: whole.replace(b".block_count", b".block_xxxxx"), "block_count"),
        (lambda whole: whole.replace(b"ggml.tokens", b"ggml.xxxxxx"), "tokenizer"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(make_llm, tmp_path, damage, cause):
    path = write(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(PrefetchRagError, match=rf"m\.gguf.*{cause}"):
        make_llm(path)


def test_no_damage_to_the_header_raises_anything_else(tmp_path):
    whole, seeded = write(path := tmp_path / "m.gguf").read_bytes(), random.Random(0)
    table = whole.index(b"token_embd.weight")
    for at in [*seeded.sample(range(700), 40), *seeded.sample(range(table, table + 1200), 20)]:
        path.write_bytes(whole[:at] + bytes([seeded.randrange(256)]) + whole[at + 1 :])
        with suppress(PrefetchRagError):
            assert load_gguf(path, None, None, is_cpu=True).model.config.hidden_size == 128


@pytest.mark.parametrize(
    "options", [{"model": "none.gguf"}, {"model": ".", "gguf_file": "no.gguf"}]
)
def test_a_missing_file_is_named(make_llm, options):
    with pytest.raises(PrefetchRagError, match=r"cannot load 'no\w*\.gguf'"):
        make_llm(**options)
