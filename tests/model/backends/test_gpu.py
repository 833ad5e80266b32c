"""The GPU back end: run in Triton's interpreter against transformers, and compiled for GPUs."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from torch.utils._python_dispatch import _get_current_dispatch_mode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from prefetch_rag.model.backends.compiled.families import FAMILIES as KNOWN
from prefetch_rag.model.backends.gpu import backend, batches
from prefetch_rag.model.backends.gpu.backend import TritonBackend
from prefetch_rag.model.backends.gpu.checks import check_placing
from prefetch_rag.model.backends.graphs import RECORDERS
from prefetch_rag.model.drafts import Drafter, Leaf
from prefetch_rag.model.scores import BEST, SUMMARY_WIDTH, Summarised, entropy
from prefetch_rag.model.sequence import TunedSequence
from tests import CAN_INTERPRET
from tests.helpers import ask, documents, faults, hits, rag_prompt, retriever_of
from tests.model.backends.test_graphs import Recording, empty, refusing
from tests.model.backends.test_kernels import FAMILIES, bf16_model, error, in_fp32
from tests.model.test_families import ORIGINAL, rope
from tests.scheduling.test_batching import at_once
from tests.seams import foresee, runtime_of
from tests.tiny import (
    A,
    B,
    chat_ids,
    ids_of,
    stock_ids,
    stock_text,
    tiny_model,
    tiny_tokenizer,
    with_adapter,
)

triton = pytest.importorskip("triton")
PROMPT = rag_prompt(B[:200], A[:200])
# Between them, these have every family and every option of the kernels.
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, **rope("yarn", **ORIGINAL)},
    "mistral": {"num_key_value_heads": 1},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"num_attention_heads": 20, "head_dim": 16},
    "smollm3": {"num_key_value_heads": 1},
    "gemma3": {"num_key_value_heads": 1},
    "granite": {"num_key_value_heads": 1},
    "granite 4": {"num_key_value_heads": 1},
    "phi3": {"num_key_value_heads": 1},
    "phi": {"num_key_value_heads": 1},
}


@pytest.fixture
def interpreter(monkeypatch):
    """LLMs that are made from now on run on the Triton back end."""
    if not CAN_INTERPRET:
        pytest.skip("on a GPU, `python -m benchmarks.gpu` checks the kernels")
    if Version(triton.__version__) < Version("3.7") and Version(np.__version__) > Version("2.3.9"):
        pytest.skip("this Triton's interpreter does not work with this NumPy")
    from triton.runtime import interpreter

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Checks that it then discards, and setting itself up at every inner call, take half its time.
    builder, set_up, seen = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def call(kernel, *arguments, **options):
        if kernel.fn not in seen:
            seen.add(kernel.fn)
            set_up(kernel.fn)
        return kernel.rewrite()(*arguments, **options)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    return interpreter


@pytest.fixture
def unchecked(monkeypatch):
    """Skip the long part of the self-check, for tests that compare with a reference themselves."""
    monkeypatch.setattr(backend, "check_steps", lambda *_: None)
    monkeypatch.setattr(backend, "check_placing", lambda *_: None)


def small_model():
    return tiny_model(num_key_value_heads=1, num_hidden_layers=1)


def on_kernels(llm):
    return isinstance(runtime_of(llm).backend, TritonBackend)


@torch.no_grad()
def stock_logits(model, prompt, answer):
    ids = chat_ids(tiny_tokenizer(), prompt)
    return model(torch.tensor([ids + answer[:-1]])).logits[0, len(ids) - 1 :].float()


def test_every_family_of_the_kernels_is_tried():
    assert {FAMILIES[name][0] for name in MODELS} == set(KNOWN)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_scores_as_stock(interpreter, unchecked, make_llm, picked, scores, name):
    model = bf16_model(name, **MODELS[name])
    llm = make_llm(model, max_new_tokens=2)
    assert (ask(llm, PROMPT)[1].notes, on_kernels(llm)) == ([], True)
    expected = stock_logits(in_fp32(model), PROMPT, picked)
    assert error(torch.stack(scores), expected) < 1e-4
    assert picked == expected.argmax(-1).tolist()
    assert all(isinstance(row, Summarised) for row in scores)
    assert list(map(entropy, scores)) == pytest.approx(list(map(entropy, expected)), abs=1e-3)
    if name in ("gemma3", "smollm3", "phi"):  # they rotate by layer, or only some channels
        with torch.inference_mode():
            check_placing(runtime_of(llm).backend)


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.06), ("float16", 0.005)])
def test_16_bits_with_an_adapter_score_as_stock(
    interpreter, unchecked, make_llm, picked, scores, dtype, limit
):
    model = with_adapter(bf16_model("mistral", num_key_value_heads=1).to(getattr(torch, dtype)))
    weights = {name: each.data_ptr() for name, each in model.named_parameters()}
    llm = make_llm(model, dtype=None, max_new_tokens=1)
    assert (ask(llm, PROMPT)[1].notes, on_kernels(llm)) == ([], True)
    assert error(scores[0], stock_logits(in_fp32(model), PROMPT, picked)[0]) < limit
    assert weights == {name: each.data_ptr() for name, each in model.named_parameters()}


def test_a_quantised_model_keeps_its_own_linears(
    interpreter, unchecked, make_llm, tmp_path, picked, scores
):
    tiny_model(intermediate_size=128, num_key_value_heads=4).save_pretrained(tmp_path / "model")
    config = BitsAndBytesConfig(load_in_4bit=True)
    load = partial(AutoModelForCausalLM.from_pretrained, quantization_config=config)
    llm = make_llm(load(tmp_path / "model", device_map="cpu"), dtype=None, max_new_tokens=1)
    assert (ask(llm, "Why?")[1].notes, on_kernels(llm)) == ([], True)
    expected = stock_logits(load(tmp_path / "model", device_map="cpu"), "Why?", picked)
    assert error(scores[0], expected[0]) < 0.02


def watch_caches(components):
    """Return a list that gets the cache of each call in each step."""
    caches = []

    def watching(kind):
        def score(self, tokens, steps):
            caches.extend(step.cache for step in steps)
            return kind.score(self, tokens, steps)

        return type(kind.__name__, (kind,), {"score": score})

    components.backends = tuple(map(watching, components.backends))
    return caches


def test_a_later_call_takes_a_prefixs_pages_by_reference(
    interpreter, unchecked, make_llm, components
):
    model, caches = small_model(), watch_caches(components)
    llm, prompts = make_llm(model, max_new_tokens=2), [PROMPT, PROMPT + " And who said so?"]
    for prompt in prompts:
        assert ask(llm, prompt)[0] == stock_text(model, tiny_tokenizer(), prompt, 2)
    first, second = caches[0], caches[-1]
    assert first.blocks[0] is second.blocks[0] and first.blocks[-1] is not second.blocks[-1]


def test_a_summary_has_the_likeliest_tokens_and_their_chances(interpreter):
    summarise = import_module("prefetch_rag.model.backends.gpu.rowwise").summarise
    logits = 3 * torch.randn(2, 20_000, generator=torch.Generator().manual_seed(0))
    summarise(logits, torch.arange(2), out := torch.zeros(2, SUMMARY_WIDTH))
    chances, tokens = logits.softmax(-1).topk(4)
    torch.testing.assert_close(out[:, BEST:], torch.cat([tokens, chances], 1))


def test_a_leaf_that_turns_out_right_takes_the_place_of_the_draft(
    interpreter, unchecked, monkeypatch, make_llm, components, picked, scores
):
    model, prompt = tiny_model(num_key_value_heads=1, num_hidden_layers=2), "Why?"
    whole = (asked := chat_ids(tiny_tokenizer(), prompt)) + stock_ids(model, asked, 6)
    taken, take, drafters = [], TunedSequence.take_leaf, []

    class Branching(Drafter):
        def branched(self, draft, rows):
            drafters.append(self)
            first, second, *_ = *whole[len(self._ids) :], 0
            return [first, second + 1, 7], [Leaf(0, first + 1), Leaf(1, second), Leaf(2, 8)]

    def take_leaf(sequence, home, position):
        take(sequence, home, position)
        taken.append((position, sequence.attention_weights(position)))

    monkeypatch.setattr(TunedSequence, "take_leaf", take_leaf)
    components.drafter = Branching
    assert ask(make_llm(model, max_new_tokens=6, reuse="off"), prompt)[1].drafted_tokens == 3
    expected = stock_logits(model, prompt, picked)
    assert asked + picked == whole and error(torch.stack(scores), expected) < 1e-4

    ((position, weights),) = taken
    model.set_attn_implementation("eager")
    stock = model(torch.tensor([whole[: position + 1]]), output_attentions=True)
    assert error(weights, stock.attentions[1][0, :, -1].detach().square().mean(0).sqrt()) < 1e-4
    learned = drafters[0].recycler.chances(tuple(whole[position - 1 : position + 1]), -1, 0, 0)
    assert list(learned)[:4] == stock.logits[0, -1].topk(4).indices.tolist()


def test_sampling_with_penalties_and_a_grammar_waits_once_for_each_step(
    request, unchecked, monkeypatch, make_llm, components, picked
):
    form = {"type": "json_object", "schema": {"enum": ["north pier", "south quay", 1874]}}
    options = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 3}
    expected, report = ask(make_llm(small_model(), **options), "Where?", response_format=form)
    request.getfixturevalue("interpreter")
    whole, caches, reads = foresee(components), watch_caches(components), []
    # The first two drafted tokens are right, and the grammar forbids the next.
    whole += [0] * report.prompt_tokens + picked[:3] + ids_of("{")
    llm = make_llm(in_fp32(small_model()), **options)
    caches.clear()
    for name in ("tolist", "item", "__int__", "__float__", "__bool__"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda it, own=own: reads.append(it) or own(it))
    text, report = ask(llm, "Where?", response_format=form)
    assert len(reads) == len(caches) > 2
    assert (text, report.drafted_tokens, on_kernels(llm)) == (expected, 2, True)


def test_stored_chunks_repairs_and_joins_give_what_the_modules_give(
    request, unchecked, make_llm, components, store, scores
):
    model, chunks = tiny_model(), documents(a=A[:200], b=B[:200])
    prefetch = {"mode": "sync", "entropy_threshold": 0, "max_retrievals": 1}
    retriever = retriever_of(lambda _: chunks[:1])
    caches = watch_caches(components)

    def answer(store):
        scores.clear()
        llm = make_llm(model, store=store, max_new_tokens=3)
        llm.prebuild(chunks)
        llm = make_llm(model, store=store, max_new_tokens=3, retriever=retriever, prefetch=prefetch)
        text, report = ask(llm, rag_prompt(B[:200]))
        assert (hits(report), faults(report)) == ([("b", True), ("a", True)], [])
        facts = text, report.reused_tokens, report.repaired_tokens, report.exact
        return on_kernels(llm), facts, torch.stack(scores), caches[-1].read(0, 100)[0].clone()

    _, expected, logits, kv = answer(store / "modules")
    request.getfixturevalue("interpreter")
    model = in_fp32(model)  # a model of its own gets a runtime of its own
    is_on_kernels, facts, own_logits, own_kv = answer(store / "kernels")
    assert (is_on_kernels, facts) == (True, expected)
    assert error(own_logits, logits) < 0.01
    assert error(own_kv, kv) < 0.01


def replaying(interpreter, monkeypatch):
    """Make a recording hold Triton's launches too, with the arguments that they had then."""
    run = interpreter.InterpretedFunction.run

    def recorded(kernel, *arguments, **options):
        if recording := _get_current_dispatch_mode():
            recording.operations.append((partial(run, kernel), arguments, options, None))
        else:
            run(kernel, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", recorded)
    monkeypatch.setitem(RECORDERS, "cpu", Recording.of_each)


def test_every_step_of_calls_with_drafts_is_a_replay(
    interpreter, monkeypatch, make_llm, components
):
    replaying(interpreter, monkeypatch)
    model, whole = tiny_model(num_key_value_heads=1, num_hidden_layers=3), foresee(components)
    llm, prompts = make_llm(model, max_new_tokens=5), [rag_prompt(A, B), "Why?", "Who was it?"]
    answers = [stock_ids(model, chat_ids(tiny_tokenizer(), prompt), 5) for prompt in prompts]
    whole += chat_ids(tiny_tokenizer(), prompts[0]) + answers[0]
    monkeypatch.setattr(runtime_of(llm).backend.runner.network, "forward", None)
    results = [each.result() for each in at_once(llm, [(prompt, {}) for prompt in prompts])]
    assert [text for text, _ in results] == [
        tiny_tokenizer().decode(answer).rstrip("\ufffd") for answer in answers
    ]
    assert [report.notes for _, report in results] == [[]] * 3
    assert results[0][1].drafted_tokens == 3

    runtime, ids = runtime_of(llm), ids_of(A[:60])
    with torch.no_grad(), runtime.tuned_sequence() as sequence:
        runtime.worker.run(sequence.compute(ids, range(len(ids)), keep=2))
        weights, state = (
            sequence.attention_weights(len(ids) - 1),
            sequence.inner_state(len(ids) - 1),
        )
        model.set_attn_implementation("eager")
        stock = model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
    assert (
        error(
            weights, torch.cat(stock.attentions[1:])[:, :, -1].flatten(0, 1).square().mean(0).sqrt()
        )
        < 1e-4
    )
    assert error(state[:64], stock.hidden_states[1][0, -1]) < 1e-4


@pytest.mark.parametrize(("recorder", "cause"), [(refusing, "not permitted"), (empty, "scores")])
def test_steps_that_cannot_be_graphs_still_run_on_the_kernels(
    interpreter, monkeypatch, make_llm, recorder, cause
):
    monkeypatch.setitem(RECORDERS, "cpu", recorder)
    model = small_model()
    text, report = ask(llm := make_llm(model, max_new_tokens=1), "Why?")
    assert (text, on_kernels(llm)) == (stock_text(model, tiny_tokenizer(), "Why?", 1), True)
    assert "not replayed as graphs" in report.notes[0] and cause in report.notes[0]


def short_sighted(attend):
    def wrong(queries, inputs, layer, heads, scaling, window, *others):
        return attend(queries, inputs, layer, heads, scaling, 40, *others)

    return wrong


def out_of_resources(_):
    def launch(*_):
        raise triton.OutOfResources(2**20, 2**16, "shared memory")

    return launch


def off_by_one(place):
    return lambda run, *others: place(run._replace(rows=slice(1, run.rows.stop - 1)), *others)


@pytest.mark.parametrize(
    ("module", "name", "fault", "cause"),
    [
        ("network", "attend", short_sighted, "a step of 160 rows"),
        ("network", "activate", out_of_resources, "shared memory"),
        ("placing", "place", off_by_one, "not placed"),
        ("backend", "why_unserved", lambda _: lambda _: "Triton is not installed", "not installed"),
    ],
)
def test_a_kernel_that_fails_gives_way_to_the_modules_and_says_so(
    interpreter, monkeypatch, make_llm, module, name, fault, cause
):
    module = import_module(f"prefetch_rag.model.backends.gpu.{module}")
    monkeypatch.setattr(module, name, fault(getattr(module, name)))
    model = small_model()
    text, report = ask(make_llm(model), PROMPT)
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    assert "without the GPU kernels" in report.notes[0] and cause in report.notes[0]


@given(st.lists(st.tuples(st.integers(1, 400), st.floats(0, 1)), min_size=1, max_size=80))
def test_batches_keep_every_row_in_order_and_fit_a_replay(sizes):
    parts = [
        batches.Part(number, *[list(range(rows))] * 3, round(share * rows))
        for number, (rows, share) in enumerate(sizes, start=1)
    ]
    seen = []
    for batch in batches.batches_of(parts, 256):
        batches.pack(batch, array := batches.unfilled(256), 8, 0)
        inputs = batches.Inputs(*array)
        blocks = list(zip(inputs.starts, inputs.counts, strict=True))[: batches.max_blocks(256, 8)]
        rows = [row for start, count in blocks for row in range(start, start + count)]
        scored = set(inputs.scored[: batches.MAX_SCORED])
        assert all(len(set(inputs.tables[at : at + count])) == 1 for at, count in blocks if count)
        seen += [(inputs.tables[row], inputs.positions[row], row in scored) for row in rows]
    assert seen == [
        (part.table, at, at >= len(part.tokens) - part.keep)
        for part in parts
        for at in part.positions
    ]


@pytest.mark.slow
def test_every_kernel_compiles_for_four_gpus_within_their_shared_memory():
    script = Path(__file__).with_name("compile_for_gpus.py")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # that only takes time
    said = subprocess.check_output([sys.executable, script], env=env, text=True)
    built = list(map(json.loads, said.splitlines()))
    folder = Path(batches.__file__).parent
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    launched = set(re.findall(r"(\w+)\[\(.*\)\]\(", source))
    assert {(each["kernel"], each["capability"]) for each in built} == set(
        product(launched, (80, 86, 89, 90))
    )
    assert min(each["spare_bytes"] for each in built) >= 0
    assert all(it["uses_tensor_cores"] for it in built if it["kernel"] in ("_attend", "_place"))
    assert all(it["loads_ahead"] for it in built if it["kernel"] == "_attend")
