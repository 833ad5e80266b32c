"""The compiled kernels against torch and plain transformers, and life without a compiler."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from prefetch_rag import PrefetchRagError
from prefetch_rag.model.backends.compiled import build
from prefetch_rag.model.backends.compiled.backend import CompiledBackend
from prefetch_rag.model.backends.compiled.binding import Format, Kernels, load_kernels
from prefetch_rag.model.backends.compiled.families import Linear
from prefetch_rag.model.backends.compiled.instruction_sets import AMX
from prefetch_rag.model.backends.compiled.model import CompiledModel
from prefetch_rag.model.backends.compiled.weights import (
    MIN_VOCABULARY,
    own_matrix,
    quantised_matrices,
)
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.model.backends.probe import ComputeConfig
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.kv_transfer import place_by_torch
from prefetch_rag.model.sequence import TunedSequence
from tests.helpers import ask, entries, hits, rag_prompt
from tests.model.test_families import MIXED, ORIGINAL, rope
from tests.seams import PREFER_KERNELS, runtime_of, unprobed
from tests.tiny import VOCABULARY, A, B, C, chat_ids, tiny_model, tiny_tokenizer

INSTRUCTION_SETS = build.usable_instruction_sets()
pytestmark = needs_kernels = pytest.mark.skipif(not INSTRUCTION_SETS, reason="no kernels here")

SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32, "initializer_range": 0.08}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 4,
}
GRANITE_4 = {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "shared_intermediate_size": 192,
    "mamba_n_heads": 4,
}
FAMILIES = {
    "llama": ("llama", {"num_attention_heads": 6}),
    "biases, no shared heads": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "wide heads, yarn": ("llama", {"head_dim": 128, **rope("yarn", **ORIGINAL)}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "gemma3": ("gemma3_text", MIXED),
    "granite": ("granite", MULTIPLIERS),
    "granite 4": ("granitemoehybrid", MULTIPLIERS | GRANITE_4),
    "phi3": ("phi3", {"sliding_window": 40, **rope("default", partial_rotary_factor=0.75)}),
    "phi": ("phi", {"head_dim": 48}),
}
TOKENS = torch.randint(VOCABULARY, (150,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPT = rag_prompt(B, A)


@pytest.fixture(autouse=True)
def kernels_win(components):
    components.backends = PREFER_KERNELS
    with torch.no_grad():
        yield


def bf16_model(name="llama", **more):
    family, overrides = FAMILIES[name]
    model = tiny_model(family, **SIZES | overrides | more)
    for weight in model.parameters():
        if weight.dim() == 1:  # norms start as ones and biases as zeros, which would hide faults
            weight.data += 0.3 * torch.randn_like(weight)
        weight.data = weight.bfloat16()
    return model


def in_fp32(model):
    return copy.deepcopy(model).float()


def sequence_on(model, format=None, kernels=None):
    sequence = TunedSequence(
        CompiledBackend(CompiledModel(model, kernels or load_kernels(), format))
    )
    sequence.reserve(len(TOKENS))
    sequence.write(torch.full_like(sequence.read(0, len(TOKENS)), torch.nan))
    return sequence


def step(sequence, positions, keep=None):
    return sequence.step([TOKENS[at] for at in positions], list(positions), keep or len(positions))


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, ids=lambda each: each.name)
def every_kernels(request):
    return Kernels(request.param, "cc")


def as_matrix(linear, format):
    if format in (Format.INT8, Format.INT4):
        return next(quantised_matrices([(Linear(linear), format)], load_kernels()))
    linear.to(torch.float16 if format == Format.FP16 else torch.bfloat16)
    return own_matrix(Linear(linear))


# In 16 bits it is at most what rounding the inputs to bf16 costs, as in stock transformers.
ROUNDING = {Format.BF16: 2**-9, Format.FP16: 2**-9, Format.INT8: 0.012, Format.INT4: 0.15}


@settings(max_examples=40)
@given(
    rows=st.integers(1, 70),
    outputs=st.integers(1, 130),
    inputs=st.sampled_from([32, 96, 1024, 1056, 4128]),
    format=st.sampled_from(list(ROUNDING)),
)
def test_a_product_is_torchs(every_kernels, rows, outputs, inputs, format):
    torch.manual_seed(rows)
    linear = torch.nn.Linear(inputs, outputs, bias=rows % 2 == 0).bfloat16()
    values, weights = torch.randn(rows, inputs).bfloat16().float(), linear.weight.float()
    expected = values @ weights.T + (0 if linear.bias is None else linear.bias.float())
    actual = every_kernels.multiply(as_matrix(linear, format), values)
    typical = values.norm(dim=1, keepdim=True) * weights.norm(dim=1) / inputs**0.5
    errors = (actual - expected) / (ROUNDING[format] * typical)
    assert errors.abs().max() < 3
    assert errors.numel() < 20 or errors.square().mean() < 0.6


@settings(max_examples=80)
@given(
    size=st.floats(1e-9, 1e9),
    nonzero=st.sampled_from([1, 2, 5, 1024, 16384]),
    format=st.sampled_from([Format.BF16, Format.INT8]),
)
def test_the_largest_products_do_not_overflow(size, nonzero, format):
    linear = torch.nn.Linear(16384, 2, bias=False).bfloat16()
    linear.weight.zero_()[0, :nonzero] = -size
    row = linear.weight[:1].float()
    largest, nothing = load_kernels().multiply(as_matrix(linear, format), row)[0].tolist()
    assert largest == pytest.approx(float(row.square().sum()), rel=0.01, abs=0)
    assert nothing == 0


@settings(max_examples=30)
@given(
    rows=st.integers(1, 40),
    outputs=st.integers(20, 130),
    inputs=st.sampled_from([32, 96, 1056]),
    format=st.sampled_from([Format.BF16, Format.FP16, Format.INT8]),
    data=st.data(),
)
def test_rough_rows_are_near_and_leave_the_others_as_they_are(
    every_kernels, rows, outputs, inputs, format, data
):
    torch.manual_seed(rows)
    rough = data.draw(st.integers(1, rows))
    matrix, values = as_matrix(torch.nn.Linear(inputs, outputs), format), torch.randn(rows, inputs)
    fine, mixed = (every_kernels.multiply(matrix, values, rough=each) for each in (0, rough))
    assert torch.equal(mixed[rough:], fine[rough:])
    assert error(mixed[:rough], fine[:rough]) < 0.03
    assert torch.equal(every_kernels.multiply(matrix, values[:1], rough=1), mixed[:1])


@pytest.mark.parametrize("format", [Format.BF16, Format.FP16, Format.INT8])
def test_no_rough_row_overflows_its_sixteen_bits(every_kernels, format):
    """The sums are largest where a row points the way that an output's weights do."""
    torch.manual_seed(0)
    signs = torch.randn(600, 32).sign() * (torch.rand(600, 32) < torch.rand(600, 1))
    signs[:2], signs[2:34] = torch.tensor([[1], [-1]]), torch.eye(32) + torch.eye(32).roll(1, 1)
    linear = torch.nn.Linear(32, 600, bias=False)
    linear.weight.copy_(signs)
    actual = every_kernels.multiply(as_matrix(linear, format), signs, rough=600)
    assert (actual - signs @ signs.T).abs().max() < 0.04 * 32


@pytest.mark.parametrize("rough", [0, 2])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", ROUNDING)
def test_a_row_that_is_not_finite_spoils_its_own_result_alone(fault, format, rough):
    values = torch.ones(2, 64)
    values[0, 9] = fault
    matrix = as_matrix(torch.nn.Linear(64, 3), format)
    spoilt, sound = load_kernels().multiply(matrix, values, rough=rough)
    assert not spoilt.isfinite().any()
    assert sound.isfinite().all()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_scores_are_stocks_in_every_kind_of_step(name):
    model = bf16_model(name)
    expected = in_fp32(model)(torch.tensor([TOKENS])).logits[0]
    sequence = sequence_on(model)
    for positions in (range(140), [140], range(141, 146), [0, 33, 64, 99, 145]):
        assert error(step(sequence, positions), expected[list(positions)]) < 0.015
    assert error(step(sequence_on(model, Format.INT8), range(150)), expected) < 0.04
    assert error(step(sequence_on(model, Format.INT4), range(150)), expected) < 0.3


@pytest.mark.parametrize("format", [None, Format.INT8, Format.INT4])
def test_every_instruction_set_of_this_cpu_gives_the_same_scores(every_kernels, format):
    model = bf16_model("gemma3")
    expected = step(sequence_on(model, format), range(70))
    assert error(step(sequence_on(model, format, every_kernels), range(70)), expected) < 0.02


def adapted(dtype, **options):
    targets = ["qkv_proj", "gate_up_proj", "down_proj", "lm_head"]
    config = LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    return get_peft_model(bf16_model("phi3").to(dtype), config).eval()


def merged():
    (model := adapted(torch.bfloat16)).merge_adapter()
    return model


def switched_off():
    (model := adapted(torch.bfloat16)).base_model.disable_adapter_layers()
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: bf16_model().half(),
        lambda: adapted(torch.bfloat16, use_rslora=True),
        merged,
        switched_off,
    ],
    ids=["fp16", "lora", "merged", "switched off"],
)
def test_fp16_and_lora_run_on_the_kernels(make_llm, scores, make):
    model = make()
    weights = copy.deepcopy(model.state_dict())
    llm = make_llm(model, dtype=None, max_new_tokens=1)
    assert ask(llm, PROMPT)[1].notes == []
    assert "compiled kernels" in llm._engine.backend_description
    expected = in_fp32(model)(torch.tensor([chat_ids(tiny_tokenizer(), PROMPT)])).logits[0, -1]
    assert error(scores[0], expected) < 0.015
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("format", [None, Format.INT8, Format.INT4])
@pytest.mark.parametrize("name", ["llama", "mistral", "wide heads, yarn"])
def test_a_rows_scores_do_not_depend_on_the_rows_beside_it_or_the_threads(name, format):
    model, threads = bf16_model(name), torch.get_num_threads()
    together, alone = step(sequence_on(model, format), range(90)), sequence_on(model, format)
    assert torch.equal(torch.cat([step(alone, [at]) for at in range(90)]), together)
    torch.set_num_threads(3)
    try:
        assert torch.equal(step(sequence_on(model, format), range(90), keep=7), together[-7:])
    finally:
        torch.set_num_threads(threads)


def rough_step(sequence, positions, rough, keep=1):
    return sequence.backend.step([next(sequence.compute(TOKENS, positions, keep, rough)).rows])[0]


@pytest.mark.parametrize("format", [None, Format.INT8])
@pytest.mark.parametrize("name", ["mistral", "granite", "phi"])
def test_rough_rows_among_others_get_the_kv_that_they_get_alone(name, format):
    model, rough = bf16_model(name), {*range(5, 40), *range(43, 80, 2)}
    together, alone, fine = (sequence_on(model, format) for _ in range(3))
    if not together.backend.model.has_rough_rows:
        pytest.skip("this CPU gains nothing by them")
    scores, expected = rough_step(together, range(90), rough), rough_step(fine, range(90), ())
    for at in range(90):
        rough_step(alone, [at], rough, keep=0)
    assert torch.equal(together.read(0, 90), alone.read(0, 90))
    assert torch.equal(together.read(0, 5), fine.read(0, 5))
    assert 0 < error(scores[0], expected[0]) < 0.04


def test_only_builds_and_the_context_of_an_approximate_prompt_are_rough(make_llm, components):
    rough = []

    class Watched(unprobed(CompiledBackend)):
        def forward(self, tokens, steps, shift):
            rough.extend(at for step in steps for at in step.positions if at in step.rough)
            return super().forward(tokens, steps, shift)

    components.backends = [Watched]
    make = partial(make_llm, bf16_model(), dtype=None, max_new_tokens=1)
    make().prebuild([A])
    rough.clear()
    make().prebuild([B])
    assert len(rough) == make().get_num_tokens(B)
    rough.clear()
    assert ask(make(reuse="off"), PROMPT)[1].exact
    assert ask(make(repair_share=1), PROMPT)[1].exact
    assert not rough
    between = "This line stands between the two chunks, and is not stored."
    report = ask(llm := make(repair_share=0.4), rag_prompt(A, between, B))[1]
    assert report.repaired_tokens > 0
    assert 0 <= len(rough) - report.repaired_tokens - llm.get_num_tokens(between) <= 6


def test_cheap_rough_rows_keep_reuse_worth_it_for_a_noisy_model(make_llm, monkeypatch):
    monkeypatch.setattr("prefetch_rag.reuse.planning.share_within_budget", lambda *_: 0.8)
    llm = make_llm(bf16_model(), dtype="int8", max_new_tokens=1, repair_share=None)
    llm.prebuild([A, B, C])
    is_cheap = load_kernels().gains_by_rough_rows({Format.INT8})
    assert ask(llm, rag_prompt(A, B, C))[1].exact != is_cheap


def test_a_shortlist_holds_the_true_logits_of_the_best_tokens(every_kernels):
    torch.manual_seed(0)
    head = torch.nn.Linear(256, 3001).bfloat16()
    head.weight[2000:] = head.weight[2000] + 0.001 * torch.randn(1001, 256)  # 4 bits blur these
    rows = torch.randn(6, 256) + 30 * head.weight[[0, 7, 1999, 500, 2000, 3000]]
    full = every_kernels.multiply(matrix := as_matrix(head, Format.BF16), rows)
    short = every_kernels.multiply(matrix, rows, coarse=as_matrix(head, Format.INT4))
    assert torch.equal(short.topk(3).values, full.topk(3).values)
    assert (short[:4] == full[:4]).sum(1).max() < 60
    assert error(short[:4], full[:4]) < 0.15
    assert torch.equal(short[4:], full[4:])


def test_only_a_greedy_call_with_drafts_gets_a_shortlist(make_llm, components):
    greedy, model = [], bf16_model(vocab_size=MIN_VOCABULARY)

    class Watched(unprobed(CompiledBackend)):
        def forward(self, tokens, steps, shift):
            greedy.append(steps[0].is_greedy)
            return super().forward(tokens, steps, shift)

    components.backends = [Watched]
    model.lm_head.weight[VOCABULARY:] = 0
    llm = make_llm(model, dtype=None, reuse="off")
    whole = ask(llm, PROMPT, drafts=False)[0]
    for options in ({"temperature": 1}, {"repetition_penalty": 1.2}):
        ask(llm, PROMPT, **options)
    assert not any(greedy)
    assert (ask(llm, PROMPT)[0], greedy[-1]) == (whole, True)


def test_a_greedy_row_does_not_change_those_beside_it():
    backend = sequence_on(bf16_model(vocab_size=MIN_VOCABULARY)).backend

    def logits(*kinds):
        asked = (TunedSequence(backend).check(TOKENS, [*range(9)], 9, each, []) for each in kinds)
        return [torch.stack(each) for each in backend.step([next(each).rows for each in asked])]

    short, full = logits(True, False)
    assert torch.equal(short, *logits(True))
    assert torch.equal(full, *logits(False))
    assert not torch.equal(short, full)


def test_an_fp16_model_with_large_key_biases_is_as_precise_as_stock():
    model = bf16_model("qwen2").half()
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[15::16] = 300
    exact, stock = (each(torch.tensor([TOKENS])).logits[0] for each in (in_fp32(model), model))
    assert error(step(sequence_on(model), range(150)), exact) < error(stock, exact)


def test_texts_that_share_a_step_get_the_kv_that_they_get_alone():
    sequence, texts = sequence_on(bf16_model()), [TOKENS[20:60], TOKENS[60:61], TOKENS[70:150]]
    step(sequence, range(20))
    with pytest.raises(StopIteration) as end:
        next(sequence.compute_each(texts, 20))
    for text, kv in zip(texts, end.value.value, strict=True):
        rows = range(20, 20 + len(text))
        sequence.backend.step([next(sequence.compute(TOKENS[:20] + text, rows, rough=rows)).rows])
        assert torch.equal(kv, sequence.read(20, 20 + len(text)))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3"])
def test_the_signals_are_those_of_the_modules(name):
    model = bf16_model(name, num_hidden_layers=10, initializer_range=0.05)
    model.to(torch.float16 if name == "qwen3" else torch.bfloat16)
    modules = ModuleBackend(in_fp32(model))
    modules.tune(ComputeConfig(dtype="float32"))
    ours, theirs = sequence_on(model), TunedSequence(modules)
    for sequence in (ours, theirs):
        step(sequence, range(100), keep=3)
    assert error(ours.attention_weights(98), theirs.attention_weights(98)) < 0.02
    assert error(ours.inner_state(98), theirs.inner_state(98)) < 0.02


@pytest.mark.parametrize("name", ["llama", "wide heads, yarn", "smollm3", "gemma3", "phi3"])
@pytest.mark.parametrize("codec", ["int8", "transform"])
def test_stored_kv_is_placed_as_torch_places_it(make_llm, components, name, codec):
    moves = []

    class BothWays(unprobed(CompiledBackend)):
        def place_by_kernel(self, cache, run):
            *planes, _, width = cache.padded_shape(0)
            theirs = KVCache(cache.shapes, cache.capacity, torch.float32, cache.device)
            for each in (run._replace(shifts=torch.randn(*planes, 3, width)), run):
                assert super().place_by_kernel(cache, each)
                place_by_torch([each], theirs, self.rotation)
                moves.append(
                    error(*(it.read(run.at, run.at + run.length) for it in (cache, theirs)))
                )
            return True

    components.backends = [BothWays]
    model = bf16_model(name).to(torch.float16 if name == "phi3" else torch.bfloat16)
    llm = make_llm(model, dtype=None, codec=codec)
    llm.prebuild([A, B])
    assert not ask(llm, PROMPT)[1].exact
    assert len(moves) == 4
    assert max(moves) < 0.003


def test_a_bf16_model_runs_on_the_kernels_without_a_copy_of_its_weights(make_llm):
    model = bf16_model()
    llm = make_llm(model, dtype=None)
    assert ask(llm, PROMPT)[1].notes == []
    up = runtime_of(llm).backend.model._layers[0].up
    assert up.weights == model.model.layers[0].mlp.up_proj.weight.data_ptr()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_quantised_weights_keep_their_own_kv(make_llm, store, dtype):
    model = bf16_model()
    make_llm(model, dtype=None).prebuild([A])
    llm = make_llm(model, dtype=dtype)
    assert llm.prebuild([A]).built == 1
    assert len(entries(store)) == 2
    assert [hit for _, hit in hits(ask(llm, PROMPT)[1])] == [True]


def test_quantised_weights_are_made_once_and_again_if_damaged(tmp_path, caplog):
    model, path = bf16_model(), tmp_path / "weights"

    def scores():
        return step(
            TunedSequence(CompiledBackend(CompiledModel(model, load_kernels(), Format.INT4, path))),
            [0],
        )

    expected, whole, made = scores(), path.read_bytes(), path.stat().st_ino
    assert (torch.equal(scores(), expected), path.stat().st_ino) == (True, made)
    for damaged in (whole[:-99], b"\1" * 99 + whole[99:]):
        path.write_bytes(damaged)
        assert (torch.equal(scores(), expected), path.read_bytes()) == (True, whole)
    assert caplog.text.count("damaged") == 2


def test_weights_that_have_moved_are_not_read_at_their_old_address(make_llm):
    model = bf16_model()
    llm = make_llm(model, dtype=None, reuse="off")
    text = ask(llm, PROMPT)[0]
    model.share_memory()
    with pytest.raises(PrefetchRagError, match="weights have changed"):
        ask(llm, PROMPT)
    assert ask(make_llm(model, dtype=None, reuse="off"), PROMPT)[0] == text


def test_a_call_past_the_fixed_positions_takes_the_plain_path(make_llm):
    llm = make_llm(
        bf16_model(max_position_embeddings=60, **rope("dynamic", factor=8.0)), dtype=None
    )
    assert "compiled kernels" in llm._engine.backend_description
    text, report = ask(llm, PROMPT)
    assert (bool(text), "plain path" in report.notes[0], ask(llm, "Why?")[1].notes) == (
        True,
        True,
        [],
    )


def pruned():
    model = bf16_model()
    model.model.layers[0].mlp = bf16_model(intermediate_size=64).model.layers[0].mlp
    return model


def hooked():
    model = bf16_model()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (hooked, "layers.1.mlp"),
        (pruned, "sizes that its config"),
        (lambda: adapted(torch.bfloat16, use_dora=True), "wrapped"),
        (lambda: bf16_model(hidden_act="gelu"), "gelu"),
        (lambda: bf16_model("granite 4", num_local_experts=2), "experts"),
        (lambda: bf16_model(head_dim=24), "multiples"),
        (lambda: tiny_model("gemma2", head_dim=16).bfloat16(), "gemma2"),
    ],
)
def test_a_model_that_computes_anything_else_stays_on_its_modules(make_llm, make, cause):
    assert "linears" in make_llm(make(), dtype=None)._engine.backend_description
    with pytest.raises(PrefetchRagError, match=f"int8.*{cause}"):
        make_llm(make(), dtype="int8")


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "install gcc"), ("false", "failed")]
)
def test_without_a_compiler_it_answers_and_says_why_it_is_slower(
    make_llm, monkeypatch, compiler, cause
):
    monkeypatch.setenv("CC", compiler)
    text, report = ask(make_llm(bf16_model(), dtype=None), PROMPT)
    assert text
    assert "without the compiled kernels" in report.notes[0]
    assert cause in report.notes[0]
    with pytest.raises(PrefetchRagError, match=cause):
        make_llm(bf16_model(), dtype="int8")


@pytest.mark.skipif(AMX not in INSTRUCTION_SETS, reason="no AMX here")
def test_a_compiler_too_old_for_amx_builds_the_next_best(tmp_path, monkeypatch, caplog):
    (old := tmp_path / "old-cc").write_text('case "$*" in *-mamx*) exit 1;; esac; exec cc "$@"')
    monkeypatch.setenv("CC", f"sh {old}")
    assert load_kernels().instruction_set == "avx512-vnni"
    assert "need gcc 11" in caplog.text


def test_kernels_that_compute_wrongly_are_not_used(make_llm, components):
    class Wrong(unprobed(CompiledBackend)):
        def forward(self, *arguments):
            return -super().forward(*arguments)

    components.backends = [Wrong, ModuleBackend]
    llm = make_llm(bf16_model(seed=71), dtype=None)
    assert "scores differ" in ask(llm, PROMPT)[1].notes[0]
    assert "linears" in llm._engine.backend_description


def test_a_build_is_kept_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "one.c").write_text("int one(void) { return 1; }")
    load = partial(build.load_library, INSTRUCTION_SETS[0], "cc", tmp_path)
    monkeypatch.setenv("PREFETCH_RAG_CACHE", str(tmp_path))
    load()
    (kept,) = tmp_path.glob("kernels/*")
    whole, made = kept.read_bytes(), kept.stat().st_ino
    assert (load().one(), kept.stat().st_ino) == (1, made)
    kept.unlink()
    kept.write_bytes(whole[:5000])
    assert load().one() == 1
    assert kept.stat().st_size == len(whole)
