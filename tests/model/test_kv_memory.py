"""How much KV a call is charged and given, and when a fast device passes stored KV over."""

import threading
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig

from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchRagError
from prefetch_rag.engine import pipeline, wiring
from prefetch_rag.model import device_memory, room
from prefetch_rag.model.backends.base import Rates
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.model.kv_layout import plain_kv_layers
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.reuse import chunk_cache, payoff
from prefetch_rag.reuse.building.encoder import EntryEncoder
from prefetch_rag.reuse.planning import Planner
from prefetch_rag.store import model_store
from tests.helpers import PATIENCE_S, ask, documents, faults, hits, rag_prompt, retriever_of, until
from tests.model.test_families import reference
from tests.scheduling.test_batching import at_once
from tests.seams import runtime_of, watch_steps
from tests.tiny import ROWS, A, B, C, chat_ids, stock_text, tiny_model, tiny_tokenizer

PROMPT = rag_prompt(A, B, C)
IDS = chat_ids(tiny_tokenizer(), PROMPT)


def hybrid():
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    return tiny_model("qwen3_5_text", num_hidden_layers=4, layer_types=kinds, head_dim=16, **linear)


@pytest.mark.parametrize("name", ["gemma4", "mistral", "llama", "hybrid"])
def test_the_plain_path_is_charged_what_transformers_keeps(make_llm, name):
    model = hybrid() if name == "hybrid" else reference(name)
    with torch.no_grad():
        layers = model(torch.tensor([IDS])).cache.layers
    kept = sum(2 * it.keys.nbytes for it in layers if getattr(it, "keys", None) is not None)
    charged = runtime_of(make_llm(model)).kv_bytes(len(IDS), is_plain=True)
    assert kept <= charged <= 1.06 * kept  # it holds one token less than a window


def test_qwen_3_5_is_charged_for_its_attention_layers_alone():
    sizes = {"num_hidden_layers": 32, "num_key_value_heads": 4, "head_dim": 256}
    assert plain_kv_layers(AutoConfig.for_model("qwen3_5_text", **sizes)) == [(2048, None)] * 8


def test_each_layer_is_given_and_charged_its_own_shape(make_llm, steps):
    llm = make_llm(reference("gemma4"), max_new_tokens=1)
    ask(llm, PROMPT)
    cache = steps[-1].cache
    assert [keys.shape[3] for keys, _ in cache.layers] == [16, 32, 16, 32]
    assert sum(it.nbytes for it in cache.blocks) == runtime_of(llm).kv_bytes(cache.capacity)


@pytest.mark.parametrize("name", ["gemma4", "mistral"])
def test_a_call_that_fits_only_by_its_windows_keeps_only_those(make_llm, monkeypatch, name):
    monkeypatch.setattr(room, "WINDOWED_STEP_ROWS", 50)
    model, rows = reference(name), []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: rows.append(ids[0].shape[1]))
    llm = make_llm(model, working_kv_mb=0.14 if name == "gemma4" else 0.02)
    rows.clear()
    text, report = ask(llm, PROMPT)
    assert max(rows) <= 50 and "keeps only its sliding windows" in report.notes[0]
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)


def test_running_out_of_memory_fails_that_call_alone(make_llm, components):
    def fail_if_long(tokens, _):
        if len(tokens) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory")

    watch_steps(components, fail_if_long)
    llm = make_llm()
    with pytest.raises(PrefetchRagError, match="ran out of memory in this call"):
        llm.invoke(PROMPT)
    assert llm.invoke("Why?").text == stock_text(tiny_model(), tiny_tokenizer(), "Why?", 12)


@pytest.mark.parametrize(("free_bytes", "most_in_a_step"), [(2**30, 3), (1000, 1)])
def test_calls_take_turns_once_others_have_taken_the_devices_memory(
    make_llm, components, free_bytes, most_in_a_step
):
    sharing = []
    watch_steps(components, lambda _, steps: sharing.append(len(steps)))
    llm, prompts = make_llm(max_new_tokens=3), ["Why?", "Who?", "When?"]
    runtime_of(llm).scheduler.budget.free_bytes = lambda: free_bytes
    texts = [each.result()[0] for each in at_once(llm, [(prompt, {}) for prompt in prompts])]
    assert texts == [stock_text(tiny_model(), tiny_tokenizer(), it, 3) for it in prompts]
    assert max(sharing) == most_in_a_step


def test_on_a_busy_device_matching_and_planning_leave_the_models_thread(make_llm, monkeypatch):
    llm, threads = make_llm(max_new_tokens=2), set()
    llm.prebuild([A, B, C])
    expected = llm.invoke(PROMPT).text
    for owner, name in ((pipeline, "match_chunks"), (Planner, "plan")):

        def watched(*arguments, name=name, own=getattr(owner, name)):  # noqa: B008
            threads.add((name, threading.current_thread().name))
            return own(*arguments)

        monkeypatch.setattr(owner, name, watched)
    monkeypatch.setattr(runtime_of(llm), "device", torch.device("meta"))
    assert [each.result()[0] for each in at_once(llm, [(PROMPT, {})] * 2)] == [expected] * 2
    assert threads == {(name, "prefetch-rag background") for name in ("match_chunks", "plan")}


def test_on_a_gpu_a_chunk_is_encoded_beside_the_models_thread(make_llm, monkeypatch):
    llm, threads, encode = make_llm(max_new_tokens=2), [], EntryEncoder.encode
    llm.prebuild([A])
    monkeypatch.setattr(
        EntryEncoder,
        "encode",
        lambda *it: threads.append(threading.current_thread()) or encode(*it),
    )
    with monkeypatch.context() as patch:
        patch.setattr(runtime_of(llm), "device", torch.device("cuda"))
        llm.prebuild([B])
    assert [each.name for each in threads] == ["prefetch-rag background"]
    assert [hit for _, hit in hits(ask(llm, rag_prompt(A, B))[1])] == [True, True]


def test_memory_that_cannot_be_pinned_is_used_as_it_is_with_one_warning(monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    for tensor in torch.zeros(2, 3):
        assert device_memory.pinned(tensor, torch.device("cuda")) is tensor
    assert caplog.text.count("memory cannot be pinned") == 1


def test_retrieved_chunks_are_unpacked_together_and_pinned_before_any_call(make_llm, monkeypatch):
    make_llm().prebuild(chunks := documents(a=A, b=B))
    together, read, pinned = threading.Barrier(2), model_store.read_tensor_file, []

    def read_together(path):
        if "chunks" in path.parts:
            together.wait(PATIENCE_S)  # a later read would wait alone, and fail
        return read(path)

    monkeypatch.setattr(chunk_cache, "UNPACKING_THREADS", 2)
    monkeypatch.setattr(model_store, "read_tensor_file", read_together)
    monkeypatch.setattr(wiring, "pinned", lambda it, device: pinned.append(it) or it)
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: chunks), look_ahead=False)
    llm = make_llm(retriever=retriever, max_new_tokens=1)
    retriever.invoke("What was the total?")
    until(lambda: sum(each.dim() == 5 and each.dtype != torch.bfloat16 for each in pinned) == 2)
    assert hits(ask(llm, rag_prompt(A, B))[1]) == [("a", True), ("b", True)]


def test_a_chunk_stays_on_the_device_while_it_is_in_memory_and_has_room():
    copies = device_memory.DeviceCopies(torch.device("meta"), capacity_bytes=800)
    first, second, third = (torch.zeros(100) for _ in range(3))

    def copy_of(codes):
        run = StoredRows({"codes": codes}, None, slice(0, 1), 0, torch.zeros(1), None, "")
        return copies.of([run])[0].stored["codes"]

    kept, dropped = copy_of(first), copy_of(second)
    assert kept.is_meta and copy_of(first) is kept
    copy_of(third)
    assert copy_of(first) is kept and copy_of(second) is not dropped
    del second
    copy_of(first)
    assert len(copies._copies.items()) == 1


def on_a_device_with(components, rates):
    components.backends = [type("Timed", (ModuleBackend,), {"rates": rates})]


@pytest.mark.parametrize("step_s", [1, 1000])
def test_a_prompt_that_is_short_for_its_device_is_computed_in_full(make_llm, components, step_s):
    on_a_device_with(components, Rates(step_s, row_s=1))
    llm = make_llm(repair_share=None, max_new_tokens=1)
    llm.prebuild(chunks := [row["text"] for row in ROWS[:24:3]])
    report = ask(llm, rag_prompt(*chunks))[1]
    assert (report.exact, payoff.TOO_SHORT in report.notes) == (step_s == 1000,) * 2


def test_chunks_that_are_slower_to_read_are_computed_and_kept_for_later(make_llm, components):
    on_a_device_with(components, Rates(step_s=0, row_s=1e-9))
    make_llm().prebuild(documents(a=A, b=B))
    llm = make_llm(repair_share=None, max_new_tokens=1)
    report = ask(llm, rag_prompt(A, B))[1]
    assert [each.reason for each in report.chunks] == [payoff.NOT_IN_MEMORY] * 2
    assert (report.exact, faults(report)) == (True, [])
    until(lambda: hits(ask(llm, rag_prompt(B, A))[1]) == [("b", True), ("a", True)])
